package authority

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/klog/v2/ktesting"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/test/testkit"
)

const (
	namespace  = "culvert-system"
	secretName = "culvert-ca"
)

// cluster is a fake apiserver with an Authority. Use it in a synctest bubble.
type cluster struct {
	*fake.Clientset
	t       *testing.T
	ctx     context.Context
	logs    ktesting.Buffer
	options Options
	nodes   sync.Map // Name to UID.

	authority *Authority
	resign    func()
}

func withCluster(t *testing.T, test func(*testing.T, *cluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{Clientset: fake.NewClientset(), t: t, resign: func() {}}
		c.ctx, c.logs = testkit.RecordLogs(t)
		c.options = Options{
			Client: c.Clientset, Namespace: namespace, SecretName: secretName, AgentAccount: "culvert-agent", ServerAccount: "culvert-server",
			Lifetime: time.Minute, MaxCSRsPerNode: 10,
			Revoked: func(node string) bool { return node == "stolen" },
			NodeUID: func(name string) (string, bool) {
				uid, ok := c.nodes.Load(name)
				text, _ := uid.(string)
				return text, ok
			},
		}
		for _, node := range []string{"edge-1", "edge-2", "cloud-1"} {
			c.nodes.Store(node, "uid-of-"+node)
		}
		c.PrependReactor("create", "certificatesigningrequests", stampRequest)
		defer func() { c.resign() }()
		test(t, c)
	})
}

// stampRequest does the apiserver's part. A Holder's CSR comes from the right pod.
func stampRequest(action clienttesting.Action) (bool, runtime.Object, error) {
	request := action.(clienttesting.CreateAction).GetObject().(*csr)
	request.UID, request.CreationTimestamp = uuid.NewUUID(), metav1.Now()
	if request.Spec.Username != "" {
		return false, nil, nil
	}
	block, _ := pem.Decode(request.Spec.Request)
	content, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return true, nil, err
	}
	identity, err := pki.IdentityOf(&x509.Certificate{Subject: content.Subject})
	fromPod(request, "culvert-"+string(identity.Role), identity.Name)
	return err != nil, nil, err
}

func fromPod(request *csr, account, node string) {
	request.Spec.Username = "system:serviceaccount:" + namespace + ":" + account
	request.Spec.Extra = map[string]certificatesv1.ExtraValue{extraPodName: {"pod"}, extraPodUID: {"pod-uid"}, extraNodeName: {node}}
}

// lead hands the leadership to a new process.
func (c *cluster) lead() {
	c.resign()
	var err error
	c.authority, err = New(c.options)
	testkit.Check(c.t, err)
	c.resign = c.background(c.authority.Run)
	testkit.Advance(time.Second)
}

func (c *cluster) background(run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(c.ctx)
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	stop = func() { cancel(); running.Wait() }
	c.t.Cleanup(stop)
	return stop
}

// draft is a CSR before it is signed by its key.
type draft struct {
	*csr
	content *x509.CertificateRequest
	key     crypto.Signer
}

func (c *cluster) draft(role pki.Role, node string) *draft {
	request := &csr{
		ObjectMeta: metav1.ObjectMeta{Name: "csr-" + rand.Text()},
		Spec:       certificatesv1.CertificateSigningRequestSpec{SignerName: role.SignerName(), Usages: role.Usages()},
	}
	fromPod(request, "culvert-"+string(role), node)
	return &draft{request, &x509.CertificateRequest{Subject: role.Subject(node), DNSNames: role.DNSNames()}, newKey(c.t, elliptic.P256())}
}

func (d *draft) encode(t *testing.T) []byte {
	der, err := x509.CreateCertificateRequest(rand.Reader, d.content, d.key)
	testkit.Check(t, err)
	return der
}

func requestPEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
}

// submit creates the draft's CSR and returns its name once the authority has reacted.
func (c *cluster) submit(d *draft) string {
	if d.Spec.Request == nil {
		d.Spec.Request = requestPEM(d.encode(c.t))
	}
	_, err := c.CertificatesV1().CertificateSigningRequests().Create(c.ctx, d.csr, metav1.CreateOptions{})
	testkit.Check(c.t, err)
	synctest.Wait()
	return d.Name
}

func (c *cluster) csr(name string) *csr {
	c.t.Helper()
	request, err := c.CertificatesV1().CertificateSigningRequests().Get(c.ctx, name, metav1.GetOptions{})
	testkit.Check(c.t, err)
	return request
}

// decide does what kubectl certificate approve or deny does.
func (c *cluster) decide(name string, kind certificatesv1.RequestConditionType) {
	request := c.csr(name)
	addCondition(request, kind, "Kubectl", "")
	_, err := c.CertificatesV1().CertificateSigningRequests().UpdateApproval(c.ctx, name, request, metav1.UpdateOptions{})
	testkit.Check(c.t, err)
	synctest.Wait()
}

// wantStatus takes a list such as "Approved:OwnNode Issued".
func (c *cluster) wantStatus(name, want string) {
	c.t.Helper()
	request := c.csr(name)
	var parts []string
	for _, condition := range request.Status.Conditions {
		parts = append(parts, string(condition.Type)+":"+condition.Reason)
	}
	if len(request.Status.Certificate) > 0 {
		parts = append(parts, "Issued")
	}
	if got := strings.Join(parts, " "); got != want {
		c.t.Fatalf("the CSR is %q, want %q: %+v", got, want, request.Status.Conditions)
	}
}

func (c *cluster) secret() *corev1.Secret {
	c.t.Helper()
	secret, err := c.CoreV1().Secrets(namespace).Get(c.ctx, secretName, metav1.GetOptions{})
	testkit.Check(c.t, err)
	return secret
}

func (c *cluster) editSecret(edit func(*corev1.Secret)) {
	secret := c.secret()
	edit(secret)
	_, err := c.CoreV1().Secrets(namespace).Update(c.ctx, secret, metav1.UpdateOptions{})
	testkit.Check(c.t, err)
	synctest.Wait()
}

func (c *cluster) infoData() map[string]string {
	c.t.Helper()
	object, err := c.CoreV1().ConfigMaps(namespace).Get(c.ctx, pki.InfoName, metav1.GetOptions{})
	testkit.Check(c.t, err)
	return object.Data
}

func (c *cluster) trust() *pki.Trust {
	c.t.Helper()
	info, err := pki.ParseInfo(c.infoData())
	testkit.Check(c.t, err)
	return info.Trust
}

// writes lists the calls since ClearActions that could change such a resource.
func (c *cluster) writes(resource string) (writes []clienttesting.Action) {
	for _, action := range c.Actions() {
		if verb := action.GetVerb(); action.GetResource().Resource == resource && verb != "get" && verb != "list" && verb != "watch" {
			writes = append(writes, action)
		}
	}
	return writes
}

func newKey(t *testing.T, curve elliptic.Curve) *ecdsa.PrivateKey {
	key, err := ecdsa.GenerateKey(curve, rand.Reader)
	testkit.Check(t, err)
	return key
}
