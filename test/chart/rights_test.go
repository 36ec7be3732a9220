package chart_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/cert"

	"culvert.dev/culvert/test/lab"
	"culvert.dev/culvert/test/testkit"
)

const serverAccount = "system:serviceaccount:kube-system:culvert-server"

// attempt is a kubectl command for kube-system, with what it reads, and a part of its refusal. That is empty if it must work.
type attempt struct{ command, input, refusal string }

// wantWrites tries each as a dry run. It waits, since the apiserver takes a moment to load roles and policies.
func wantWrites(t *testing.T, l *lab.Lab, user string, writes ...attempt) {
	t.Helper()
	for _, w := range writes {
		if err := lab.Await(t.Context(), w.command, func(ctx context.Context) error {
			cmd := l.Kubectl(ctx, append([]string{"--namespace=kube-system", "--as=" + user}, strings.Fields(w.command+" --dry-run=server")...)...)
			cmd.Stdin = strings.NewReader(w.input)
			if _, err := lab.Output(cmd); w.refusal == "" {
				return err
			} else if err == nil || !strings.Contains(err.Error(), w.refusal) {
				return errors.Join(fmt.Errorf("want %q", w.refusal), err)
			}
			return nil
		}); err != nil {
			t.Fatal(w.input, err)
		}
	}
}

func asServer(t *testing.T, l *lab.Lab) kubernetes.Interface {
	config := l.Config()
	config.Impersonate.UserName = serverAccount
	client, err := kubernetes.NewForConfig(config)
	testkit.Check(t, err)
	return client
}

// testServerWrites needs the chart installed in kube-system.
func testServerWrites(t *testing.T, l *lab.Lab) {
	const apply = "apply --server-side --force-conflicts --validate=false --filename=-"
	service := func(rest string) string {
		return "{apiVersion: v1, kind: Service, metadata: {name: culvert" + rest + "}"
	}
	const onlyPorts = "nothing of its Service but the ports"
	wantWrites(t, l, serverAccount,
		attempt{apply, service("}, spec: {externalIPs: [192.0.2.1]}"), onlyPorts},
		attempt{apply, service("}, spec: {type: NodePort}"), onlyPorts},
		attempt{apply, service("}, spec: {selector: {other: pods}}"), onlyPorts},
		attempt{apply, service(", annotations: {example.com/hostname: a.example}}"), onlyPorts},
		attempt{apply, service("}, spec: {ports: [{name: port-9100, port: 9100, targetPort: 10264}]}"), ""},
		attempt{apply, `{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token,
			metadata: {name: culvert-ca, annotations: {kubernetes.io/service-account.name: default}}}`, "of type kubernetes.io/tls"},
		attempt{apply, `{apiVersion: v1, kind: Secret, type: kubernetes.io/tls, metadata: {name: culvert-ca}, data: {tls.crt: "", tls.key: ""}}`, ""},
	)

	for name, account := range map[string]string{"ours": "culvert-server", "theirs": "culvert-agent"} {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": name}},
			Spec:       corev1.PodSpec{ServiceAccountName: account, Containers: []corev1.Container{{Name: "main", Image: "image"}}},
		}
		_, err := l.Client.CoreV1().Pods(metav1.NamespaceSystem).Create(t.Context(), pod, metav1.CreateOptions{})
		testkit.Check(t, err)
	}
	server := asServer(t, l)
	const serving = `{"metadata": {"labels": {"culvert.dev/serving": "true"}}}`
	for _, c := range []struct {
		pod, patch string
		refused    bool
	}{
		{"ours", serving, false},
		{"ours", `{"metadata": {"labels": {"culvert.dev/serving": null}}}`, false},
		{"theirs", serving, true},
		{"ours", `{"metadata": {"labels": {"k8s-app": "kube-dns"}}}`, true},
		{"ours", `{"metadata": {"labels": null}}`, true},
		{"ours", `{"metadata": {"annotations": {"a": "b"}}}`, true},
		{"ours", `{"status": {"message": "a"}}`, true},
	} {
		_, err := server.CoreV1().Pods(metav1.NamespaceSystem).Patch(t.Context(), c.pod, types.MergePatchType, []byte(c.patch), metav1.PatchOptions{}, "status")
		if (err != nil) != c.refused || c.refused && !strings.Contains(err.Error(), "nothing of a pod but") {
			t.Errorf("patching %s with %s: got %v", c.pod, c.patch, err)
		}
	}
	for component, refused := range map[string]bool{"culvert-server": false, "kubelet": true} {
		event := &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: "edge.1"}, InvolvedObject: corev1.ObjectReference{Kind: "Node", Name: "edge"}, Source: corev1.EventSource{Component: component}}
		_, err := server.CoreV1().Events(metav1.NamespaceDefault).Create(t.Context(), event, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		want(t, fmt.Sprintf("an Event of %s is refused (%v)", component, err), err != nil, refused)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	want(t, "making a key", err, nil)
	request, err := cert.MakeCSRFromTemplate(key, &x509.CertificateRequest{})
	want(t, "making a CSR", err, nil)
	for signer, refusal := range map[string]string{"culvert.dev/server": "", "example.com/other": "only for Culvert's signers"} {
		wantWrites(t, l, serverAccount, attempt{"create --validate=false --filename=-", fmt.Sprintf(`{apiVersion: certificates.k8s.io/v1, kind: CertificateSigningRequest,
			metadata: {name: csr}, spec: {signerName: %s, usages: [client auth], request: %s}}`, signer, base64.StdEncoding.EncodeToString(request)), refusal})
	}

	put := func(name string) error {
		_, err := server.CoordinationV1().Leases(metav1.NamespaceSystem).Update(t.Context(), &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.UpdateOptions{})
		return err
	}
	want(t, "creating its Lease", put("culvert-leader"), nil)
	want(t, "creating it over another replica's fails", put("culvert-leader") != nil, true)
	want(t, "another Lease is forbidden", apierrors.IsForbidden(put("kube-scheduler")), true)
}

// testSelectorsOfTheServer holds the chart's idea of NodeRestriction to the real one. It needs Node edge.
func testSelectorsOfTheServer(t *testing.T, l *lab.Lab) {
	nodes := kubeletClient(t, l, "edge").CoreV1().Nodes()
	for _, label := range strings.Fields(`cloud example.com/cloud eks.amazonaws.com/nodegroup notkubernetes.io/a kubernetes.io.example/a kubernetes.io
		kubernetes.io/hostname kubernetes.io/os kubernetes.io/arch beta.kubernetes.io/os beta.kubernetes.io/arch beta.kubernetes.io/instance-type
		topology.kubernetes.io/zone topology.kubernetes.io/region failure-domain.beta.kubernetes.io/zone failure-domain.beta.kubernetes.io/region
		node.kubernetes.io/a a.node.kubernetes.io/a kubelet.kubernetes.io/a a.kubelet.kubernetes.io/a
		node-restriction.kubernetes.io/a a.node-restriction.kubernetes.io/a node-role.kubernetes.io/a mynode.kubernetes.io/a kubernetes.io/role topology.k8s.io/a`) {
		_, kubeletErr := nodes.Patch(t.Context(), "edge", types.MergePatchType, fmt.Appendf(nil, `{"metadata": {"labels": {%q: "a"}}}`, label),
			metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}})
		_, chartErr := template(t, fmt.Sprintf("server: {nodeSelector: {%s: a}}", label))
		if (kubeletErr == nil) == (chartErr == nil) {
			t.Errorf("label %s: the kubelet got %v, and the chart %v", label, kubeletErr, chartErr)
		}
	}
}
