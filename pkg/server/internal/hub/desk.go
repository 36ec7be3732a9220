package hub

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	certificatesclient "k8s.io/client-go/kubernetes/typed/certificates/v1"
	"k8s.io/client-go/util/retry"

	"culvert.dev/culvert/pkg/internal/enrol"
	"culvert.dev/culvert/pkg/internal/members"
	"culvert.dev/culvert/pkg/internal/pki"
)

const (
	// firstPatience lets a member say soon that it waits for a person.
	firstPatience = 4 * time.Second
	answerTimeout = 5 * time.Second
	// One member's requests reach the apiserver at this pace, after a burst.
	requestPause, requestBurst = 2 * time.Second, 20
)

// Clusters is the part of a members.Client that writes a status.
type Clusters interface {
	Get(context.Context, string, metav1.GetOptions) (*members.MemberCluster, error)
	Patch(context.Context, string, types.PatchType, []byte, metav1.PatchOptions, ...string) (*members.MemberCluster, error)
}

// Desk answers members' requests at the link port, and files their CSRs for the
// leader to approve and sign. Every replica has one. Set every exported field.
type Desk struct {
	Roster      *Roster
	Clusters    Clusters
	CSRs        certificatesclient.CertificateSigningRequestInterface
	Credentials pki.Credentials
	Info        func() *pki.Info

	mu         sync.Mutex
	allowances map[account]*rate.Limiter
	prunedAt   time.Time
}

// account keeps whoever has a member's token, even an expired one, from using up
// what that member needs to renew, or to join with a new token.
type account struct {
	uid                string
	certified, expired bool
}

// Receive takes conn over, and reads a request while ctx lasts. It answers a
// stranger itself, and returns why. For a member, it returns the rest of the work.
func (d *Desk) Receive(ctx context.Context, conn net.Conn) (finish func(context.Context), err error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	secured := tls.Server(conn, enrol.ServerTLS(d.Credentials))
	request, err := enrol.Read[enrol.Request](secured)
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("reading a member's request: %.200w", err)
	}
	a, why := d.Roster.admit(request, secured.ConnectionState().PeerCertificates, d.Credentials.Trust())
	if why != nil {
		reply(secured, enrol.Answer{Refusal: why})
		return nil, errors.New(why.Message)
	}
	return func(ctx context.Context) { reply(secured, d.answer(ctx, a)) }, nil
}

func reply(conn net.Conn, answer enrol.Answer) {
	_ = conn.SetDeadline(time.Now().Add(answerTimeout))
	_ = enrol.Write(conn, answer) // A member that hears nothing asks again.
	_ = conn.Close()
}

func (d *Desk) answer(ctx context.Context, a applicant) enrol.Answer {
	if a.CSR == "" {
		if info := d.Info(); info == nil {
			return enrol.Answer{Refusal: enrol.Refuse(enrol.Unavailable, "%v", pki.ErrNoTrust)}
		} else if a.expired == nil {
			return enrol.Answer{Info: info.Data()}
		}
		return enrol.Answer{Refusal: a.expired}
	}
	certificate, err := d.certify(ctx, a)
	var (
		refused *enrol.RefusedError
		pending *pki.PendingError
		denied  *pki.DeniedError
	)
	switch {
	case err == nil:
		return enrol.Answer{Certificate: string(certificate)}
	case errors.As(err, &refused):
	case errors.As(err, &pending):
		refused = enrol.Refuse(enrol.Pending, "%v", err)
	case errors.As(err, &denied), apierrors.IsInvalid(err):
		refused = enrol.Refuse(enrol.Denied, "%.600v", err)
	default:
		refused = enrol.Refuse(enrol.Unavailable, "the server cannot file the CSR now: %.600v", err)
	}
	return enrol.Answer{Refusal: refused}
}

func (d *Desk) certify(ctx context.Context, a applicant) ([]byte, error) {
	request := pki.MemberRequest{Name: a.Member, UID: a.uid, PEM: a.CSR}
	if !d.allow(account{a.uid, a.certified, a.expired != nil}) {
		return nil, enrol.Refuse(enrol.Unavailable, "member %s asks too often; its agents retry by themselves", a.Member)
	}
	patience := firstPatience
	if a.Wait {
		patience = enrol.Patience
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if a.expired != nil {
		// A person may take longer to approve a CSR than its token lasts.
		if _, err := d.CSRs.Get(ctx, request.CSRName(), metav1.GetOptions{}); apierrors.IsNotFound(err) {
			return nil, a.expired
		} else if err != nil {
			return nil, err
		}
	}
	if err := d.pin(ctx, a); err != nil {
		return nil, err
	}
	return request.File(ctx, d.CSRs)
}

// allow counts a request against its account.
func (d *Desk) allow(who account) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.allowances == nil {
		d.allowances = map[account]*rate.Limiter{}
	}
	if time.Since(d.prunedAt) > time.Minute {
		d.prunedAt = time.Now()
		maps.DeleteFunc(d.allowances, func(_ account, unused *rate.Limiter) bool { return unused.Tokens() >= requestBurst })
	}
	if d.allowances[who] == nil {
		d.allowances[who] = rate.NewLimiter(rate.Every(requestPause), requestBurst)
	}
	return d.allowances[who].Allow()
}

// pin gives the name to the applicant's cluster, unless another was first, even
// at another replica: the write fails if the object has changed since the read.
func (d *Desk) pin(ctx context.Context, a applicant) error {
	known, _ := d.Roster.clusters.Get(a.Member)
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		var version string
		if known.clusterID == "" {
			member, err := d.Clusters.Get(ctx, a.Member, metav1.GetOptions{})
			if err != nil {
				return err
			}
			known, version = trim(member), member.ResourceVersion
		}
		if known.uid != a.uid {
			return fmt.Errorf("MemberCluster %s has just been removed", a.Member)
		}
		if why := a.fits(known); why != nil {
			return why
		} else if known.clusterID != "" {
			return nil
		}
		return patchStatus(ctx, d.Clusters, a.Member, metav1.ObjectMeta{ResourceVersion: version}, a.Pin)
	})
}

// patchStatus writes one part of a status, if the object still has what ifStill holds.
func patchStatus[Part members.Pin | members.Observed](ctx context.Context, clusters Clusters, name string, ifStill metav1.ObjectMeta, part Part) error {
	patch, err := json.Marshal(struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   Part              `json:"status"`
	}{ifStill, part})
	if err == nil {
		_, err = clusters.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	}
	return err
}
