package pki

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"
)

type csr = certificatesv1.CertificateSigningRequest

// CSRClient is the part of a typed client that files a CSR and waits for it.
type CSRClient interface {
	Create(context.Context, *csr, metav1.CreateOptions) (*csr, error)
	Get(context.Context, string, metav1.GetOptions) (*csr, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

const (
	callTimeout  = 20 * time.Second
	watchTimeout = 10 * time.Minute
	// A CSR that takes longer than this is worth a log line.
	slowAnswer = 3 * time.Second
)

// PendingError means that a CSR exists and has no answer yet.
type PendingError struct {
	Name     string
	Approved bool
}

func (e *PendingError) Error() string {
	if e.Approved {
		return fmt.Sprintf("CSR %s is approved but not signed; check that a Culvert server is running, and what its log says of the CA", e.Name)
	}
	return fmt.Sprintf("CSR %s is waiting for approval; check that a Culvert server is running or, "+
		"if approval is manual, run: kubectl certificate approve %[1]s", e.Name)
}

// DeniedError means that a CSR was denied, or that the signer refused it.
type DeniedError struct{ Name, Reason, Message string }

func (e *DeniedError) Error() string {
	return fmt.Sprintf("CSR %s was denied (%.100s): %.500s", e.Name, e.Reason, e.Message)
}

// NewCSR returns the request, in PEM, with which the role's holder of that name has a key certified.
func (r Role) NewCSR(name string, keyPEM []byte) ([]byte, error) {
	key, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	if err != nil {
		return nil, fmt.Errorf("reading the key: %w", err)
	}
	csrPEM, err := cert.MakeCSRFromTemplate(key, &x509.CertificateRequest{Subject: r.Subject(name), DNSNames: r.DNSNames()})
	if err != nil {
		return nil, fmt.Errorf("making a CSR: %w", err)
	}
	return csrPEM, nil
}

// requestCertificate makes a key and has it certified, waiting for as long as that
// takes. Meanwhile it tells report what it waits for. It returns the certificate
// and then the key, in PEM.
//
// client-go's util/certificate does not fit:
//   - Its Manager drops the key and submits another CSR after any error or 15 minutes,
//     so CSRs pile up and a person may approve one that nobody waits for. Its timers
//     also miss a change of the clock.
//   - csr.WaitForCertificate lists CSRs, which an agent's role does not allow.
//   - csr.RequestCertificate turns a TLS error into text, which hides a wrong clock from BlameClock.
func requestCertificate(ctx context.Context, client CSRClient, role Role, node string, report func(error)) ([]byte, error) {
	keyPEM, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return nil, fmt.Errorf("making a key: %w", err)
	}
	csrPEM, err := role.NewCSR(node, keyPEM)
	if err != nil {
		return nil, err
	}
	s := submission{client: client, wanted: csrObject(role, csrName(role, node, csrPEM), csrPEM), report: report, logger: klog.FromContext(ctx)}
	issued, err := s.await(ctx)
	if err != nil {
		return nil, err
	}
	return slices.Concat(issued.Status.Certificate, []byte("\n"), keyPEM), nil
}

func csrObject(role Role, name string, csrPEM []byte) *csr {
	return &csr{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       certificatesv1.CertificateSigningRequestSpec{Request: csrPEM, SignerName: role.SignerName(), Usages: role.Usages()},
	}
}

// csrName is derived from the content, so that sending a CSR again after a lost answer makes no second one.
func csrName(role Role, name string, content []byte) string {
	sum := sha256.Sum256(content)
	return fmt.Sprintf("culvert-%s-%.200s-%x", role, name, sum[:5])
}

// submission creates one CSR and waits for it, through outages of the apiserver and of the approver.
type submission struct {
	client CSRClient
	wanted *csr
	report func(error)
	logger klog.Logger

	created    bool
	lastLogged string
}

// await returns the CSR once it is issued. It fails only if the CSR is denied or ctx ends.
func (s *submission) await(ctx context.Context) (*csr, error) {
	var failingSince, lastLine time.Time
	for {
		began := time.Now()
		issued, err := s.createAndWatch(ctx)
		var denied *DeniedError
		switch {
		case issued != nil || errors.As(err, &denied):
			return issued, err
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case apierrors.IsNotFound(err):
			s.created = false
			err = fmt.Errorf("CSR %s was deleted; filing it again", s.wanted.Name)
		case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
			err = fmt.Errorf("the apiserver refuses the request; check this pod's credentials and its role for CSRs: %w", err)
		case err != nil:
			err = fmt.Errorf("cannot reach the apiserver to request one: %w", BlameClock(err))
		}
		if err != nil {
			s.report(err)
			if time.Since(lastLine) > 5*time.Minute {
				lastLine = time.Now()
				s.logger.Error(err, "The certificate request is held up; retrying")
			}
		}

		if failingSince.IsZero() || time.Since(began) > 2*callTimeout {
			failingSince = time.Now()
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(outagePause(failingSince)):
		}
	}
}

// createAndWatch is one attempt: it creates the CSR if need be and watches it until
// it is issued or denied. It returns nil and no error if the watch ends first.
func (s *submission) createAndWatch(ctx context.Context) (*csr, error) {
	ctx, cancel := context.WithTimeout(ctx, watchTimeout)
	defer cancel()
	call, cancelCall := context.WithTimeout(ctx, callTimeout)
	defer cancelCall()

	if !s.created {
		if _, err := s.client.Create(call, s.wanted.DeepCopy(), metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return nil, err
		}
		s.created = true
	}
	// Watching before reading leaves no gap, and needs no version that could be too old.
	watcher, err := s.client.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + s.wanted.Name, ResourceVersion: "0"})
	if err != nil {
		return nil, err
	}
	defer watcher.Stop()
	latest, err := s.client.Get(call, s.wanted.Name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}

	slow := time.After(slowAnswer)
	for {
		var pending *PendingError
		if err := outcome(latest); err == nil {
			return latest, nil
		} else if !errors.As(err, &pending) {
			return nil, err
		}
		s.report(pending)

		select {
		case <-ctx.Done():
			return nil, nil
		case <-slow:
			if text := pending.Error(); text != s.lastLogged {
				s.lastLogged = text
				s.logger.Info("Waiting for a certificate", "cause", text)
			}
		case event, open := <-watcher.ResultChan():
			if !open || event.Type == watch.Error {
				return nil, nil
			}
			if changed, ok := event.Object.(*csr); ok && changed.Name == s.wanted.Name && changed.UID == latest.UID {
				if event.Type == watch.Deleted {
					return nil, apierrors.NewNotFound(certificatesv1.Resource("certificatesigningrequests"), s.wanted.Name)
				}
				latest = changed
			}
		}
	}
}

// outcome returns nil for an issued CSR, else a *PendingError or a *DeniedError.
func outcome(request *csr) error {
	approved := false
	for _, condition := range request.Status.Conditions {
		switch condition.Type {
		case certificatesv1.CertificateDenied, certificatesv1.CertificateFailed:
			return &DeniedError{Name: request.Name, Reason: condition.Reason, Message: condition.Message}
		case certificatesv1.CertificateApproved:
			approved = true
		}
	}
	if approved && len(request.Status.Certificate) > 0 {
		return nil
	}
	return &PendingError{Name: request.Name, Approved: approved}
}
