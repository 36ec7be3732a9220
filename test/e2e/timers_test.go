//go:build e2e

package e2e

import (
	"fmt"
	"testing"
	"time"
)

// These tests do not measure speed; the benchmarks do. But some outcomes would
// come about anyway when one of Culvert's timers ran out. To show that it was
// not the timer, a test requires the outcome sooner.
const (
	// dialTimeout is how long an agent waits for one address of a server.
	dialTimeout = 6 * time.Second
	// linkPatience is how long a request waits on a silent link before that is given up.
	linkPatience = 8 * time.Second
	// heartbeatPeriod is the longest that an idle link goes without a packet.
	heartbeatPeriod = 14 * time.Second
	// hangLimit is how soon a hung replica must be left.
	hangLimit = 20 * time.Second
	// resumeWindow is how long a lost link's streams wait for it to return.
	resumeWindow = time.Minute
	// resyncPeriod is how often a server rewrites its rules when nothing has changed.
	resyncPeriod = 10 * time.Second
	// handshakeTimeout is the default of the server's flag of that name.
	handshakeTimeout = 10 * time.Second
	// drainTimeout is how long a replaced process may serve what it could not hand over.
	drainTimeout = 2 * time.Minute
	// stopTimeout is how long one that nothing replaces may take: a pod's grace period, less the drain.
	stopTimeout = 15 * time.Second
)

// by is eventually with a deadline.
func by(t *testing.T, deadline time.Time, what string, f func() error) {
	t.Helper()
	took := eventually(t, what, f)
	t.Logf("waited %s for %s", took.Round(time.Millisecond), what)
	if late := time.Since(deadline); late > 0 {
		fail(t, fmt.Errorf("%s came %s too late", what, late))
	}
}

// within is by for a deadline that counts from now.
func within(t *testing.T, limit time.Duration, what string, f func() error) {
	t.Helper()
	by(t, time.Now().Add(limit), what, f)
}
