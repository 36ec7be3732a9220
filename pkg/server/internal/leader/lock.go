package leader

import (
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/throttle"
)

// reportingLock logs, at a limited rate, why the Lease is out of reach.
type reportingLock struct {
	resourcelock.Interface
	logger  klog.Logger
	repeats *throttle.Repeats
}

func (l *reportingLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(ctx)
	return record, raw, l.report(err)
}

func (l *reportingLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.report(l.Interface.Create(ctx, record))
}

func (l *reportingLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.report(l.Interface.Update(ctx, record))
}

func (l *reportingLock) report(err error) error {
	routine := err == nil || errors.Is(err, context.Canceled) ||
		apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err) || apierrors.IsConflict(err)
	if !routine && l.repeats.Allow("") {
		l.logger.Info("Cannot read or write the Lease; trying again", "lease", l.Describe(), "cause", err)
	}
	return err
}
