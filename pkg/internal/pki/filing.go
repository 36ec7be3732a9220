package pki

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	certificatesclient "k8s.io/client-go/kubernetes/typed/certificates/v1"
	"k8s.io/klog/v2"
)

type (
	csr       = certificatesv1.CertificateSigningRequest
	csrClient = certificatesclient.CertificateSigningRequestInterface
)

const (
	callTimeout  = 20 * time.Second
	watchTimeout = 10 * time.Minute
	// A CSR that takes longer than this is worth a log line.
	promptAnswer = 3 * time.Second
)

// PendingError means that a CSR is filed and has no answer yet.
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

// filing sees one CSR through outages of the apiserver and of the approver.
type filing struct {
	role   Role
	node   string
	report func(error)
	logger klog.Logger

	filed      bool
	lastLogged string
}

// await returns the CSR once it is issued. It fails only if the CSR is denied or ctx ends.
func (f *filing) await(ctx context.Context, client csrClient, wanted *csr) (*csr, error) {
	wanted.GenerateName, wanted.Name = "", csrName(f.role, f.node, wanted.Spec.Request)

	var troubleSince, lastLine time.Time
	for {
		began := time.Now()
		issued, err := f.follow(ctx, client, wanted)
		var denied *DeniedError
		switch {
		case issued != nil || errors.As(err, &denied):
			return issued, err
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case apierrors.IsNotFound(err):
			f.filed = false
			err = fmt.Errorf("CSR %s was deleted; filing it again", wanted.Name)
		case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
			err = fmt.Errorf("the apiserver refuses the request; check this pod's credentials and its role for CSRs: %w", err)
		case err != nil:
			err = fmt.Errorf("cannot reach the apiserver to request one: %w", BlameClock(err))
		}
		if err != nil {
			f.report(err)
			if time.Since(lastLine) > 5*time.Minute {
				lastLine = time.Now()
				f.logger.Error(err, "The certificate request is held up; retrying")
			}
		}

		if troubleSince.IsZero() || time.Since(began) > 2*callTimeout {
			troubleSince = time.Now()
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(outagePause(troubleSince)):
		}
	}
}

// csrName follows from the content, so that a CSR can be sent again when the answer was lost.
func csrName(role Role, name string, content []byte) string {
	sum := sha256.Sum256(content)
	return fmt.Sprintf("culvert-%s-%.200s-%x", role, name, sum[:5])
}

// follow files the CSR if need be and watches it. It returns nil and no error
// if the watch ends first.
func (f *filing) follow(ctx context.Context, client csrClient, wanted *csr) (*csr, error) {
	ctx, cancel := context.WithTimeout(ctx, watchTimeout)
	defer cancel()
	call, cancelCall := context.WithTimeout(ctx, callTimeout)
	defer cancelCall()

	if !f.filed {
		if _, err := client.Create(call, wanted.DeepCopy(), metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return nil, err
		}
		f.filed = true
	}
	// Watching before reading leaves no gap, and needs no version that could be too old.
	watcher, err := client.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + wanted.Name, ResourceVersion: "0"})
	if err != nil {
		return nil, err
	}
	defer watcher.Stop()
	latest, err := client.Get(call, wanted.Name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}

	slow := time.After(promptAnswer)
	for {
		var pending *PendingError
		if err := outcome(latest); err == nil {
			return latest, nil
		} else if !errors.As(err, &pending) {
			return nil, err
		}
		f.report(pending)

		select {
		case <-ctx.Done():
			return nil, nil
		case <-slow:
			if text := pending.Error(); text != f.lastLogged {
				f.lastLogged = text
				f.logger.Info("Waiting for a certificate", "cause", text)
			}
		case event, open := <-watcher.ResultChan():
			if !open || event.Type == watch.Error {
				return nil, nil
			}
			if changed, ok := event.Object.(*csr); ok && changed.Name == wanted.Name && changed.UID == latest.UID {
				if event.Type == watch.Deleted {
					return nil, apierrors.NewNotFound(certificatesv1.Resource("certificatesigningrequests"), wanted.Name)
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
