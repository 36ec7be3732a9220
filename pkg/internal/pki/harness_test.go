package pki_test

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/klog/v2/ktesting"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/pki/pkitest"
	"culvert.dev/culvert/test/testkit"
)

type csr = certificatesv1.CertificateSigningRequest

var csrResource = certificatesv1.SchemeGroupVersion.WithResource("certificatesigningrequests")

type behaviour int

const (
	issuing behaviour = iota
	denying
	ignoring
	unreachable
	losingAnswers // Stores the CSR, but the caller sees an error.
)

// api is an apiserver with a scripted signer. Use it in a synctest bubble.
type api struct {
	*fake.Clientset
	t    *testing.T
	ctx  context.Context
	logs ktesting.Buffer
	skew atomic.Int64 // How far the holders' clock is ahead.

	mu        sync.Mutex
	behaviour behaviour
	ca        *pkitest.CA
	lifetime  time.Duration
}

func newAPI(t *testing.T) *api {
	a := &api{Clientset: fake.NewSimpleClientset(), t: t, ca: pkitest.New(t), lifetime: pkitest.Lifetime}
	a.ctx, a.logs = testkit.RecordLogs(t)
	a.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.behaviour == unreachable {
			return true, nil, syscall.ECONNREFUSED
		}
		create, ok := action.(clienttesting.CreateActionImpl)
		if !ok {
			return false, nil, nil
		}
		request := create.Object.(*csr)
		request.UID = uuid.NewUUID()
		switch a.behaviour {
		case issuing:
			a.issue(request)
		case denying:
			request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateDenied, Reason: "NodeRevoked", Message: "not you"}}
		case losingAnswers:
			_ = a.Tracker().Add(request)
			return true, nil, syscall.ECONNRESET
		default:
		}
		return false, nil, nil
	})
	return a
}

func (a *api) issue(request *csr) {
	block, _ := pem.Decode(request.Spec.Request)
	content, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		a.t.Error(err)
		return
	}
	identity, _ := pki.IdentityOf(&x509.Certificate{Subject: content.Subject, NotAfter: time.Now().Add(a.lifetime)})
	request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateApproved}}
	request.Status.Certificate = pki.EncodePEM(a.ca.Sign(identity.Template(time.Now()), content.PublicKey))
}

func (a *api) change(edit func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	edit()
}

func (a *api) behave(b behaviour) { a.change(func() { a.behaviour = b }) }

func (a *api) csrs() []csr {
	list, err := a.Tracker().List(csrResource, certificatesv1.SchemeGroupVersion.WithKind("CertificateSigningRequest"), metav1.NamespaceAll)
	testkit.Check(a.t, err)
	return list.(*certificatesv1.CertificateSigningRequestList).Items
}

func (a *api) wantCSRs(least, most int) {
	a.t.Helper()
	if got := len(a.csrs()); got < least || got > most {
		a.t.Fatalf("%d CSRs were filed, want %d to %d", got, least, most)
	}
}

// answer issues the only CSR.
func (a *api) answer() {
	a.t.Helper()
	a.wantCSRs(1, 1)
	request := &a.csrs()[0]
	a.issue(request)
	testkit.Check(a.t, a.Tracker().Update(csrResource, request, ""))
}

// start runs a holder until stop is called or the test ends.
func (a *api) start(role pki.Role, node, dir string) (holder *pki.Holder, stop func()) {
	holder, err := pki.NewHolder(a.ctx, pki.HolderOptions{Client: a.CertificatesV1().CertificateSigningRequests(), Role: role, Name: node, Dir: dir})
	testkit.Check(a.t, err)
	holder.SetWallClock(func() time.Time { return time.Now().Add(time.Duration(a.skew.Load())) })
	ctx, cancel := context.WithCancel(a.ctx)
	var running sync.WaitGroup
	running.Go(func() { holder.Run(ctx) })
	stop = func() { cancel(); running.Wait() }
	a.t.Cleanup(stop)
	testkit.Advance(time.Second)
	return holder, stop
}

func (a *api) agent() *pki.Holder {
	holder, _ := a.start(pki.Agent, "edge-1", "")
	return holder
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
