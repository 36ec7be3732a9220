package authority

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/server/internal/mirror"
)

// Each certificate takes two writes, and etcd commits concurrent writes together.
const workersPerRole = 8

// csrController approves, denies and signs the CSRs of Culvert's signers, for one term as leader.
type csrController struct {
	*Options
	metrics *metrics
	tracker *tracker
	signer  atomic.Pointer[ca]
	queues  []*csrQueue

	denialLog, limitLog, errorLog rate.Sometimes
}

// csrQueue holds one signer's CSRs, so that a server never queues behind a fleet of agents.
type csrQueue struct {
	role  pki.Role
	open  *mirror.Mirror[*csr] // Holds nil for a CSR that is issued, denied or failed.
	names workqueue.TypedRateLimitingInterface[string]
}

func newCSRController(options *Options, metrics *metrics) *csrController {
	c := &csrController{
		Options:   options,
		metrics:   metrics,
		tracker:   newTracker(options.MaxCSRsPerNode),
		denialLog: rate.Sometimes{First: 20, Interval: 10 * time.Second},
		limitLog:  rate.Sometimes{Interval: time.Minute},
		errorLog:  rate.Sometimes{Interval: 30 * time.Second},
	}
	roles := []pki.Role{pki.Server, pki.Agent}
	if options.MemberUID != nil {
		roles = append(roles, pki.Member)
	}
	for _, role := range roles {
		q := &csrQueue{role: role}
		q.names = workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](50*time.Millisecond, 3*time.Second))
		q.open = mirror.New(options.Client.CertificatesV1().CertificateSigningRequests(),
			mirror.Selection{Fields: "spec.signerName=" + role.SignerName()}, q.ifOpen, q.enqueue)
		c.queues = append(c.queues, q)
	}
	return c
}

func (q *csrQueue) ifOpen(request *csr) *csr {
	if request.Spec.SignerName != q.role.SignerName() || len(request.Status.Certificate) > 0 ||
		hasCondition(request, certificatesv1.CertificateDenied) || hasCondition(request, certificatesv1.CertificateFailed) {
		return nil
	}
	return request
}

func (q *csrQueue) enqueue(name string) {
	if request, _ := q.open.Get(name); request != nil {
		q.names.Add(name)
	}
}

func (q *csrQueue) openRequests() (open []*csr) {
	for _, request := range q.open.Snapshot() {
		if request != nil {
			open = append(open, request)
		}
	}
	return open
}

// setSigner sets the CA, and queues the requests that waited for one.
func (c *csrController) setSigner(signer *ca) {
	if old := c.signer.Swap(signer); old != nil && old.Equal(signer.Certificate) {
		return
	}
	for _, q := range c.queues {
		for _, request := range q.openRequests() {
			q.names.Add(request.Name)
		}
	}
}

func (c *csrController) run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for _, q := range c.queues {
		defer q.names.ShutDown()
		running.Go(func() { q.open.Run(ctx) })
		for range workersPerRole {
			running.Go(func() { c.work(ctx, q) })
		}
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(resync):
		}
		var open []*csr
		for _, q := range c.queues {
			open = append(open, q.openRequests()...)
		}
		c.tracker.prune(open)
	}
}

func (c *csrController) work(ctx context.Context, q *csrQueue) {
	for {
		name, shutDown := q.names.Get()
		if shutDown || ctx.Err() != nil {
			return
		}
		var err error
		if request, _ := q.open.Get(name); request != nil {
			err = c.process(ctx, q, request.DeepCopy())
		}
		if err == nil || apierrors.IsNotFound(err) {
			q.names.Forget(name)
		} else {
			q.names.AddRateLimited(name)
			if !errors.Is(err, errNodeUnknown) && !apierrors.IsConflict(err) && ctx.Err() == nil {
				c.errorLog.Do(func() { klog.FromContext(ctx).Error(err, "Cannot answer a CSR; retrying", "csr", name) })
			}
		}
		q.names.Done(name)
	}
}

func approved(request *csr) bool { return hasCondition(request, certificatesv1.CertificateApproved) }

func hasCondition(request *csr, kind certificatesv1.RequestConditionType) bool {
	for _, condition := range request.Status.Conditions {
		if condition.Type == kind && condition.Status == corev1.ConditionTrue {
			return true
		}
	}
	return false
}
