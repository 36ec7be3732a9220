//go:build e2e

package e2e

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"culvert.dev/culvert/test/lab"
)

// A csrDraft is a request for an agent's certificate that a test may spoil before filing it.
type csrDraft struct {
	from    kubernetes.Interface
	key     crypto.Signer
	content x509.CertificateRequest
	spec    certificatesv1.CertificateSigningRequestSpec
}

func newKey(t *testing.T) *ecdsa.PrivateKey {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	return key
}

func agentSubject(node string) pkix.Name {
	return pkix.Name{CommonName: "culvert:agent:" + node, Organization: []string{"culvert:agents"}}
}

func draftCSR(t *testing.T, from kubernetes.Interface, node string) *csrDraft {
	t.Helper()
	return &csrDraft{from, newKey(t), x509.CertificateRequest{Subject: agentSubject(node)}, certificatesv1.CertificateSigningRequestSpec{
		SignerName: "culvert.dev/agent",
		Usages:     []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth},
	}}
}

// file returns the name of the CSR, which is deleted when the test ends.
func (d *csrDraft) file(t *testing.T) string {
	t.Helper()
	der, err := x509.CreateCertificateRequest(rand.Reader, &d.content, d.key)
	check(t, err)
	d.spec.Request = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
	request, err := d.from.CertificatesV1().CertificateSigningRequests().Create(t.Context(),
		&certificatesv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}, Spec: d.spec}, metav1.CreateOptions{})
	check(t, err)
	undo(t, func(ctx context.Context) error {
		return cluster.Client.CertificatesV1().CertificateSigningRequests().Delete(ctx, request.Name, metav1.DeleteOptions{})
	})
	return request.Name
}

// verdictOn returns "Issued", "Pending", or a refusal such as "Denied:OtherNode".
func verdictOn(t *testing.T, name string) string {
	t.Helper()
	request, err := cluster.Client.CertificatesV1().CertificateSigningRequests().Get(t.Context(), name, metav1.GetOptions{})
	check(t, err)
	if len(request.Status.Certificate) > 0 {
		return "Issued"
	}
	for _, condition := range request.Status.Conditions {
		if condition.Type != certificatesv1.CertificateApproved {
			return string(condition.Type) + ":" + condition.Reason
		}
	}
	return "Pending"
}

func awaitVerdict(t *testing.T, name string) (verdict string) {
	t.Helper()
	eventually(t, "a verdict on "+name, func() error {
		if verdict = verdictOn(t, name); verdict == "Pending" {
			return errors.New("it is pending")
		}
		return nil
	})
	return verdict
}

func wantVerdict(t *testing.T, name, want string) {
	t.Helper()
	if got := awaitVerdict(t, name); got != want {
		t.Errorf("CSR %s: got %s, want %s", name, got, want)
	}
}

func TestWrongCSRsAreDenied(t *testing.T) {
	begin(t)
	const node = lab.EdgeB
	agentPod := clientFor(t, podKubeconfig(t, awaitPod(t, agent, node, running)))
	kubelet := clientFor(t, cluster.Node(node).Kubeconfig())

	token, err := cluster.Client.CoreV1().ServiceAccounts(lab.Namespace).CreateToken(t.Context(), "culvert-agent", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	check(t, err)
	config := rest.AnonymousClientConfig(cluster.Config())
	config.BearerToken = token.Status.Token
	unbound := kubernetes.NewForConfigOrDie(config)

	// Another account's pod on the same node, which RBAC lets file CSRs.
	kubectl(t, "create", "clusterrolebinding", "test-csrs", "--clusterrole=culvert-agent", "--serviceaccount=default:default")
	undo(t, func(ctx context.Context) error {
		return cluster.Client.RbacV1().ClusterRoleBindings().Delete(ctx, "test-csrs", metav1.DeleteOptions{})
	})
	pod, err := cluster.Client.CoreV1().Pods(metav1.NamespaceDefault).Get(t.Context(), lab.PodOn(node), metav1.GetOptions{})
	check(t, err)
	neighbour := clientFor(t, podKubeconfig(t, pod))

	weak, err := rsa.GenerateKey(rand.Reader, 1024)
	check(t, err)
	asServer := func(d *csrDraft) {
		d.content.Subject = pkix.Name{CommonName: "culvert:server:" + node, Organization: []string{"culvert:servers"}}
		d.content.DNSNames = []string{"server.culvert.internal"}
		d.spec.SignerName, d.spec.Usages = "culvert.dev/server", append(d.spec.Usages, certificatesv1.UsageServerAuth)
	}

	foreign := draftCSR(t, agentPod, node)
	foreign.spec.SignerName = "example.com/agent"
	untouched := foreign.file(t)

	for _, c := range []struct {
		name  string
		spoil func(*csrDraft)
		want  string
	}{
		{"the pod's own request", func(*csrDraft) {}, "Issued"},
		{"the kubelet's own request", func(d *csrDraft) { d.from = kubelet }, "Issued"},
		{"another node's name", func(d *csrDraft) { d.content.Subject = agentSubject(lab.EdgeA) }, "Denied:OtherNode"},
		{"a kubelet with another node's name", func(d *csrDraft) { d.from, d.content.Subject = kubelet, agentSubject(lab.EdgeA) }, "Denied:OtherNode"},
		{"the server's signer", asServer, "Denied:WrongRequester"},
		{"a kubelet with the server's signer", func(d *csrDraft) { d.from = kubelet; asServer(d) }, "Denied:WrongRequester"},
		{"an extra name", func(d *csrDraft) { d.content.DNSNames = []string{"server.culvert.internal"} }, "Denied:WrongNames"},
		{"an extra group", func(d *csrDraft) { d.content.Subject.Organization = []string{"culvert:agents", "system:nodes"} }, "Denied:WrongSubject"},
		{"an extra usage", func(d *csrDraft) { d.spec.Usages = append(d.spec.Usages, certificatesv1.UsageServerAuth) }, "Denied:WrongUsages"},
		{"a CA flag", func(d *csrDraft) {
			d.content.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 19}, Value: []byte{0x30, 3, 1, 1, 0xff}}}
		}, "Denied:CARequested"},
		{"a weak key", func(d *csrDraft) { d.key = weak }, "Denied:WeakKey"},
		{"a token not bound to a pod", func(d *csrDraft) { d.from = unbound }, "Denied:NotBoundToPod"},
		{"another service account", func(d *csrDraft) { d.from = neighbour }, "Denied:WrongRequester"},
		{"an administrator", func(d *csrDraft) { d.from = cluster.Client }, "Denied:WrongRequester"},
	} {
		t.Run(c.name, func(t *testing.T) {
			draft := draftCSR(t, agentPod, node)
			c.spoil(draft)
			wantVerdict(t, draft.file(t), c.want)
		})
	}

	request, err := cluster.Client.CertificatesV1().CertificateSigningRequests().Get(t.Context(), untouched, metav1.GetOptions{})
	check(t, err)
	if len(request.Status.Conditions)+len(request.Status.Certificate) > 0 {
		t.Errorf("another signer's CSR has the status %v", request.Status)
	}
}

func TestApprovalByAPerson(t *testing.T) {
	begin(t)
	removeStateDirsAtEnd(t)
	upgradeNoWait(t, "--set", "certificates.approval=manual", "--set", "agent.stateHostPath="+stateDir)
	// The old server approves the one that replaces it, and the agents that ask in time.
	eventually(t, "the pods' agents to link", func() error {
		for _, node := range edgeNodes {
			for _, request := range csrsOf(t, agent, node) {
				if len(request.Status.Conditions) == 0 {
					tryKubectl(t, "certificate", "approve", request.Name)
				}
			}
		}
		return checkLinked(t.Context())
	})

	kubectl(t, "delete", "csr", "--all")
	replacePod(t, server, lab.Cloud1)
	serverCSR := onlyCSR(t, server, lab.Cloud1).Name
	awaitLog(t, server, lab.Cloud1, "waits for kubectl certificate approve", serverCSR)
	kubectl(t, "certificate", "approve", serverCSR)
	wantVerdict(t, serverCSR, "Issued")
	awaitLinked(t)

	sideBySide(t, map[string]func(*testing.T){
		"deny and approve": testDenyAndApprove,
		"a wrong request is still denied": func(t *testing.T) {
			wantVerdict(t, draftCSR(t, clientFor(t, cluster.Node(lab.EdgeB).Kubeconfig()), lab.EdgeA).file(t), "Denied:OtherNode")
		},
		"a certificate on the host outlives its pod": func(t *testing.T) {
			before := len(csrsOf(t, agent, lab.EdgeA))
			replacePod(t, agent, lab.EdgeA)
			awaitPod(t, agent, lab.EdgeA, lab.PodReady)
			reach(t, lab.EdgeA)
			if after := len(csrsOf(t, agent, lab.EdgeA)); after != before {
				t.Errorf("the new pod filed %d CSRs", after-before)
			}
			file, err := os.Stat(cluster.Node(lab.EdgeA).File(stateDir + "/agent.pem"))
			if check(t, err); file.Mode() != 0o600 {
				t.Errorf("the key has mode %s", file.Mode())
			}
		},
	})
}

func testDenyAndApprove(t *testing.T) {
	a := newLooseAgent(t, "applicant", true)
	awaitPending := func(not string) (name string) {
		t.Helper()
		eventually(t, "the agent to name its one pending CSR", func() error {
			var pending []string
			for _, request := range a.csrs(t) {
				if len(request.Status.Conditions) == 0 {
					pending = append(pending, request.Name)
				}
			}
			if len(pending) != 1 || pending[0] == not {
				return fmt.Errorf("these are pending: %v", pending)
			}
			name = pending[0]
			return contains(podLog(t, server, lab.Cloud1), name)
		})
		return name
	}

	a.start(t)
	denied := awaitPending("")
	a.awaitUnready(t, "kubectl certificate approve "+denied)
	kubectl(t, "certificate", "deny", denied)
	eventually(t, "the agent to hear", func() error { return contains(a.log(), denied+" was denied") })

	// It asks again. A restart loses that request's key, so the server clears the request away.
	forgotten := awaitPending(denied)
	check(t, a.Stop(t.Context(), "agent"))
	a.start(t)
	kubectl(t, "certificate", "approve", awaitPending(forgotten))
	eventually(t, "the tunnel", a.ask)
	if verdict := verdictOn(t, denied); !strings.HasPrefix(verdict, "Denied") {
		t.Errorf("the denied CSR is now %s", verdict)
	}
}

func TestDamagedCASecretIsLeftAlone(t *testing.T) {
	begin(t)
	open := openEcho(t, lab.EdgeA)
	secrets, bundle := cluster.Client.CoreV1().Secrets(lab.Namespace), culvertInfo(t)["ca.crt"]
	intact := secretNamed(t, "culvert-ca")
	awaitProblem := func(want float64) {
		t.Helper()
		eventually(t, "the metric", func() error {
			if got := metric(t, server, lab.Cloud1, "culvert_server_ca_problem"); got != want {
				return fmt.Errorf("it is %v, want %v", got, want)
			}
			return nil
		})
	}
	restore := func(ctx context.Context) error {
		intact.ResourceVersion = ""
		_, err := secrets.Update(ctx, intact, metav1.UpdateOptions{})
		return err
	}
	undo(t, restore)

	damaged := intact.DeepCopy()
	damaged.Data[corev1.TLSPrivateKeyKey] = damaged.Data[corev1.TLSPrivateKeyKey][:100]
	damaged, err := secrets.Update(t.Context(), damaged, metav1.UpdateOptions{})
	check(t, err)
	awaitProblem(1)
	awaitLog(t, server, lab.Cloud1, "culvert-ca, and leaving it alone")

	wantVerdict(t, draftCSR(t, clientFor(t, cluster.Node(lab.EdgeA).Kubeconfig()), lab.EdgeA).file(t), "Issued")
	if secretNamed(t, "culvert-ca").ResourceVersion != damaged.ResourceVersion {
		t.Error("the server wrote the damaged Secret")
	}

	check(t, restore(t.Context()))
	awaitProblem(0)
	open.echo(t, "undisturbed")
	if culvertInfo(t)["ca.crt"] != bundle {
		t.Error("the trust bundle changed")
	}
}
