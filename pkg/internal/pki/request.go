package pki

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	certificatesclient "k8s.io/client-go/kubernetes/typed/certificates/v1"
	"k8s.io/client-go/util/certificate"
	"k8s.io/klog/v2"
)

// request makes a key and has it certified, waiting for as long as that takes.
// Meanwhile it tells report what it waits for.
//
// Each request has a certificate.Manager of its own, whose timers never start:
// they cannot be stopped, miss a change of the clock, and file a new CSR every
// 32 s once one is denied. The Holder keeps the schedule instead.
func request(ctx context.Context, client kubernetes.Interface, role Role, node string, report func(error)) (keyPair, error) {
	csrs := &patientCSRs{
		CertificateSigningRequestInterface: client.CertificatesV1().CertificateSigningRequests(),
		filing:                             filing{role: role, node: node, report: report, logger: klog.FromContext(ctx)},
	}
	// The Manager would log, with less to say, the errors that we return.
	ctx, cancel := context.WithCancel(klog.NewContext(ctx, klog.Logger{}))
	defer cancel()

	var pair keyPair
	manager, err := certificate.NewManager(&certificate.Config{
		ClientsetFn:      func(*tls.Certificate) (kubernetes.Interface, error) { return patientClient{client, csrs}, nil },
		Template:         &x509.CertificateRequest{Subject: role.Subject(node), DNSNames: role.DNSNames()},
		SignerName:       role.SignerName(),
		Usages:           role.Usages(),
		CertificateStore: &pair,
		Ctx:              &ctx,
	})
	if err != nil {
		return keyPair{}, fmt.Errorf("set up the certificate manager: %w", err)
	}
	rotator, ok := manager.(interface{ RotateCerts() (bool, error) })
	if !ok {
		return keyPair{}, errors.New("client-go's certificate manager cannot rotate on demand")
	}
	if done, err := rotator.RotateCerts(); !done {
		if err = errors.Join(err, csrs.err); err == nil {
			err = errors.New("the certificate manager gave up on the request")
		}
		return keyPair{}, err
	}
	return pair, nil
}

// keyPair is the Manager's store: empty at first, then the request's result.
type keyPair struct{ certificatePEM, keyPEM []byte }

func (*keyPair) Current() (*tls.Certificate, error) {
	none := certificate.NoCertKeyError("a new certificate is wanted")
	return nil, &none
}

func (p *keyPair) Update(certificatePEM, keyPEM []byte) (*tls.Certificate, error) {
	p.certificatePEM, p.keyPEM = certificatePEM, keyPEM
	return &tls.Certificate{}, nil
}

// patientCSRs is the CSR API as the Manager sees it. Left to itself the Manager
// drops its key and files anew after any error or 15 minutes, so that CSRs pile
// up and a person may approve one that nobody waits for. Here Create returns
// only once the CSR is issued, and List and Watch then answer from memory.
type patientCSRs struct {
	certificatesclient.CertificateSigningRequestInterface
	filing filing

	issued *csr
	err    error
}

func (p *patientCSRs) Create(ctx context.Context, wanted *csr, _ metav1.CreateOptions) (*csr, error) {
	p.issued, p.err = p.filing.await(ctx, p.CertificateSigningRequestInterface, wanted)
	return p.issued, p.err
}

func (p *patientCSRs) List(context.Context, metav1.ListOptions) (*certificatesv1.CertificateSigningRequestList, error) {
	return &certificatesv1.CertificateSigningRequestList{}, nil
}

func (p *patientCSRs) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	events := make(replay, 1)
	events <- watch.Event{Type: watch.Added, Object: p.issued}
	return events, nil
}

// replay is a watch of what is already in the channel.
type replay chan watch.Event

func (r replay) ResultChan() <-chan watch.Event { return r }

// Stop lingers because client-go's informer watcher can miss its stop signal,
// and leak a goroutine, if that comes right after an event.
func (replay) Stop() { time.Sleep(10 * time.Millisecond) }

// patientClient is a clientset with patientCSRs in place of the real ones.
type patientClient struct {
	kubernetes.Interface
	csrs *patientCSRs
}

func (c patientClient) CertificatesV1() certificatesclient.CertificatesV1Interface {
	return patientGroup{c.Interface.CertificatesV1(), c.csrs}
}

// IsWatchListSemanticsUnSupported makes the Manager's informer call List.
func (patientClient) IsWatchListSemanticsUnSupported() bool { return true }

type patientGroup struct {
	certificatesclient.CertificatesV1Interface
	csrs *patientCSRs
}

func (g patientGroup) CertificateSigningRequests() certificatesclient.CertificateSigningRequestInterface {
	return g.csrs
}
