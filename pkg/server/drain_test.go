package server

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/agent"
	"culvert.dev/culvert/pkg/internal/memberapi"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

// inBackground returns a function that reports whether the task has returned.
func (r *rig) inBackground(task func(context.Context)) (done func() bool) {
	var returned atomic.Bool
	testkit.Go(r, func(ctx context.Context) {
		task(ctx)
		returned.Store(true)
	})
	return returned.Load
}

// outlasts checks that a drain goes on for longer than a stop without a successor would.
func (r *rig) outlasts(brief time.Duration, done func() bool, works func() error) {
	r.Helper()
	began := time.Now()
	r.await("the brief wait to pass", func() bool {
		testkit.Check(r, works())
		return time.Since(began) > brief
	})
	if done() {
		r.Fatal("it stopped with a stream open")
	}
}

func TestAReplacedReplicaServesItsStreamsUntilTheyEnd(t *testing.T) {
	r := newRig(t)
	old := r.addReplica("one", "--revision=1", "--shutdown-grace=500ms")
	fresh, third := r.addReplica("one", "--revision=2"), r.addReplica("two", "--revision=2")
	a := r.linkAgent("a", old)
	own, forwarded := r.open(old, "a", "a"), r.open(third, "a", "a")

	a.target.Set(fresh)
	done := r.inBackground(old.drain)
	r.outlasts(time.Second, done, func() error {
		return r.open(third, "a", "a").Close()
	})
	testkit.Check(t, echo(own))
	testkit.Check(t, echo(forwarded))
	r.open(third, "a", "a")
	r.open(fresh, "a", "a")

	own.Close()
	forwarded.Close()
	r.await("the drain to end, as the later streams are not its own", done)
}

func TestAReplicaStopsSoonUnlessItIsReplaced(t *testing.T) {
	for name, c := range map[string]struct {
		own, other string
		otherStops bool
	}{
		"its node is drained": {"--revision=1", "--revision=1", false},
		"a DaemonSet's":       {"--revision=", "--revision=2", false},
		"an older release":    {"--revision=1", "--revision=", false},
		"an uninstall":        {"--revision=1", "--revision=2", true},
		"the timeout":         {"--drain-timeout=1s", "--revision=2", false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			old, other := r.addReplica("one", "--revision=1", "--drain-timeout=1h", "--shutdown-grace=200ms", c.own), r.addReplica("two", c.other)
			r.linkAgent("a", other)
			r.open(old, "a", "a")
			done := r.inBackground(old.drain)
			if r.await("the drain to begin", old.links.Draining); c.otherStops {
				other.links.Drain()
			}
			r.await("the drain to end", done)
		})
	}
}

func (r *rig) linkRevision(instance, revision string, at *replica) *testAgent {
	before := len(at.links.Locate(links.Member("shop")))
	a := r.startAgent("member shop", r.ca.Credentials(pki.Member, "shop", "uid-shop"), at, func(o *agent.Options) { o.Instance, o.Revision = instance, revision })
	r.awaitKnown(a, links.Member("shop"), before+1)
	return a
}

func TestAMembersReplacedAgentFinishesItsStreamsAndGetsNoMore(t *testing.T) {
	t.Parallel()
	r, shop := newRig(t, "one", "two"), memberapi.Target{Member: "shop"}
	old := r.linkRevision("old", "1", r.replicas[0])
	path := r.openMember(r.replicas[1], shop)
	r.linkRevision("new", "2", r.replicas[1])

	done := r.inBackground(func(ctx context.Context) { old.Drain(ctx, time.Hour) })
	for _, at := range r.replicas {
		r.await("the news", func() bool { return len(at.links.Locate(links.Member("shop"))) == 1 })
		r.openMember(at, shop)
	}
	r.outlasts(3*time.Second, done, func() error { return echo(path) })
	path.Close()
	r.await("the drain to end, as the later streams are not its own", done)
}

func TestAMembersAgentStopsSoonUnlessItIsReplaced(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		others  []string
		timeout time.Duration
	}{
		"an uninstall":        {nil, time.Hour},
		"its node is drained": {[]string{"1"}, time.Hour},
		"the timeout":         {[]string{"2"}, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, shop := newRig(t, "one"), memberapi.Target{Member: "shop"}
			at := r.replicas[0]
			old := r.linkRevision("old", "1", at)
			r.openMember(at, shop)
			for _, revision := range c.others {
				r.linkRevision("other", revision, at)
			}
			r.await("the drain to end", r.inBackground(func(ctx context.Context) { old.Drain(ctx, c.timeout) }))
			r.openMember(at, shop) // The last agent serves to its end.
		})
	}
}
