// Package leader elects the replica that writes Culvert's shared objects, and
// holds what that replica publishes.
package leader

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/throttle"
)

// Election campaigns for Lease culvert-leader.
type Election struct {
	Leases    coordinationclient.LeasesGetter
	Namespace string
	// Identity should outlive a restart, so that a replica gets its own Lease
	// back without waiting for it to lapse.
	Identity string
	// Duties run during each term, and return when their context ends.
	Duties []func(context.Context)

	leading atomic.Bool
	term    sync.Mutex // held while duties run, so that terms never overlap
}

// Leading reports whether this replica leads now.
func (e *Election) Leading() bool { return e.leading.Load() }

// Run campaigns until ctx ends, and again after each lost term. It gives the
// Lease up as it returns.
func (e *Election) Run(ctx context.Context) error {
	logger := klog.FromContext(ctx)
	lock := &reportingLock{logger: logger, repeats: throttle.New(time.Minute, 1), Interface: &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: e.Namespace, Name: "culvert-leader"},
		Client:     e.Leases,
		LockConfig: resourcelock.ResourceLockConfig{Identity: e.Identity},
	}}
	// The elector would log each of its tries.
	if !logger.V(2).Enabled() {
		ctx = klog.NewContext(ctx, klog.Logger{})
	}
	lead := func(term context.Context) { e.lead(klog.NewContext(term, logger)) }
	for ctx.Err() == nil {
		elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
			Lock:            lock,
			LeaseDuration:   15 * time.Second,
			RenewDeadline:   10 * time.Second,
			RetryPeriod:     time.Second,
			ReleaseOnCancel: true,
			Callbacks:       leaderelection.LeaderCallbacks{OnStartedLeading: lead, OnStoppedLeading: func() {}},
		})
		if err != nil {
			return fmt.Errorf("setting up leader election: %w", err)
		}
		elector.Run(ctx)
	}
	e.term.Lock()
	defer e.term.Unlock()
	return nil
}

func (e *Election) lead(ctx context.Context) {
	e.term.Lock()
	defer e.term.Unlock()
	e.leading.Store(true)
	defer e.leading.Store(false)
	klog.FromContext(ctx).Info("Leading")
	var duties sync.WaitGroup
	for _, duty := range e.Duties {
		duties.Go(func() { duty(ctx) })
	}
	duties.Wait()
	klog.FromContext(ctx).Info("No longer leading")
}
