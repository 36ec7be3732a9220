package dnat

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/latest"
)

const (
	defaultResync = 10 * time.Second
	firstRetry    = 250 * time.Millisecond
)

// loop runs a sync when asked, on a timer, and again soon after a failure.
type loop struct {
	subject string // names the rules in log lines
	resync  time.Duration
	wake    latest.Bell

	mu      sync.Mutex
	problem error
	// nextSync is closed at the end of the next sync to begin.
	nextSync chan struct{}
}

func newLoop(subject string, resync time.Duration) *loop {
	if resync <= 0 {
		resync = defaultResync
	}
	return &loop{
		subject: subject, resync: resync, wake: latest.NewBell(), nextSync: make(chan struct{}),
		problem: errors.New("the " + subject + " are not written yet"),
	}
}

// Ready returns nil if the latest sync succeeded, and else why it did not.
func (l *loop) Ready() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.problem
}

// Inherit takes the rules to be in place until the first sync, as the old process left them.
func (l *loop) Inherit() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.problem = nil
}

// await returns once a sync that began after the call has ended, or ctx has.
func (l *loop) await(ctx context.Context) {
	l.mu.Lock()
	synced := l.nextSync
	l.mu.Unlock()
	l.wake.Ring()
	select {
	case <-synced:
	case <-ctx.Done():
	}
}

// run does nothing before the first ring.
func (l *loop) run(ctx context.Context, sync func() error) {
	var due <-chan time.Time
	retry := firstRetry
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.wake:
		case <-due:
		}
		l.mu.Lock()
		synced := l.nextSync
		l.nextSync = make(chan struct{})
		l.mu.Unlock()

		err := sync()
		if ctx.Err() != nil {
			return
		}
		l.report(ctx, err)
		close(synced)
		if err == nil {
			due, retry = time.After(l.resync), firstRetry
		} else {
			retry = min(retry, l.resync)
			due, retry = time.After(retry), 2*retry
		}
	}
}

func (l *loop) report(ctx context.Context, err error) {
	l.mu.Lock()
	previous := l.problem
	l.problem = err
	l.mu.Unlock()

	log := klog.FromContext(ctx)
	switch {
	case err == nil && previous != nil:
		log.Info("The " + l.subject + " are in place")
	case err != nil && (previous == nil || previous.Error() != err.Error()):
		log.Error(err, "The "+l.subject+" are not ready; retrying")
	}
}
