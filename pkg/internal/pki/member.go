package pki

import (
	"context"
	"errors"
	"fmt"
)

// The annotations with which a server says whose request it has filed.
const (
	MemberAnnotation    = "culvert.dev/member"
	MemberUIDAnnotation = "culvert.dev/member-uid"
)

// MemberRequest is a member's CSR, which a server files on its behalf.
type MemberRequest struct {
	// Name and UID are the name and spec.id of the MemberCluster that the sender has proved to be.
	Name, UID string
	PEM       string
}

// CSRName is the same whichever replica files the request, and however often.
func (r MemberRequest) CSRName() string { return csrName(Member, r.Name, []byte(r.UID+r.PEM)) }

// Submit creates the CSR unless it exists, and returns its certificate in PEM. It calls
// onPending whenever it finds the CSR unanswered. If ctx ends then, the error is a *PendingError.
func (r MemberRequest) Submit(ctx context.Context, client CSRClient, onPending func()) ([]byte, error) {
	waiting := errors.New("the apiserver did not answer in time")
	wanted := csrObject(Member, r.CSRName(), []byte(r.PEM))
	wanted.Annotations = map[string]string{MemberAnnotation: r.Name, MemberUIDAnnotation: r.UID}
	s := submission{client: client, wanted: wanted, report: func(pending error) {
		waiting = pending
		onPending()
	}}
	issued, err := s.createAndWatch(ctx)
	switch {
	case err != nil:
		return nil, err
	case issued == nil:
		return nil, waiting
	case string(issued.Spec.Request) != r.PEM:
		return nil, &DeniedError{Name: issued.Name, Reason: "NameInUse", Message: fmt.Sprintf("the CSR of that name is not the one that member %s sent", r.Name)}
	}
	return issued.Status.Certificate, nil
}
