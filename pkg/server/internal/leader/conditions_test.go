package leader

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/test/testkit"
)

// fleet stands in for the apiserver and the links.
type fleet struct {
	corev1client.NodeInterface

	mu       sync.Mutex
	view     *cluster.View
	stored   map[string]cluster.Condition
	linked   bool
	revoked  bool
	notReady error
	writes   int
}

func locked[T any](f *fleet, read func() T) T {
	f.mu.Lock()
	defer f.mu.Unlock()
	return read()
}

func (f *fleet) PatchStatus(_ context.Context, name string, patch []byte) (*corev1.Node, error) {
	var node corev1.Node
	if err := json.Unmarshal(patch, &node); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.writes++
	f.stored[name] = cluster.Condition{Status: node.Status.Conditions[0].Status, Reason: node.Status.Conditions[0].Reason}
	return &node, nil
}

func viewOf(count int, edge bool) *cluster.View {
	all := make([]route.Node, count)
	for i := range all {
		all[i] = route.Node{Name: fmt.Sprint("n", i), Edge: edge}
	}
	return &cluster.View{Routes: route.Routes{Table: route.NewTable(all, func(netip.Addr) bool { return false })}}
}

func startFleet(t *testing.T, count int) *fleet {
	f := &fleet{view: viewOf(count, true), stored: map[string]cluster.Condition{}}
	go (&Conditions{
		Nodes: f,
		View:  func() *cluster.View { return locked(f, func() *cluster.View { return f.view }) },
		Stored: func(node string) cluster.Condition {
			return locked(f, func() cluster.Condition { return f.stored[node] })
		},
		Linked:     func(string) bool { return locked(f, func() bool { return f.linked }) },
		Revoked:    func(string) bool { return locked(f, func() bool { return f.revoked }) },
		LinksReady: func() error { return locked(f, func() error { return f.notReady }) },
	}).Run(t.Context())
	return f
}

// hold applies a change, lets time pass, and checks the first node's reason and the writes so far.
func (f *fleet) hold(t *testing.T, change func(), span time.Duration, reason string, writes int) {
	t.Helper()
	f.mu.Lock()
	change()
	f.mu.Unlock()
	testkit.Advance(span)
	f.mu.Lock()
	defer f.mu.Unlock()
	if got := f.stored["n0"].Reason; got != reason || f.writes != writes {
		t.Fatalf("got %q after %d writes, want %q after %d", got, f.writes, reason, writes)
	}
}

func TestOnlyALastingChangeIsWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startFleet(t, 1)
		up, down := func() { f.linked = true }, func() { f.linked = false }
		f.hold(t, down, time.Hour, reasonNever, 1)
		f.hold(t, up, 2*time.Second, reasonNever, 1)
		f.hold(t, down, time.Minute, reasonNever, 1)
		f.hold(t, up, 5*time.Second, reasonLinked, 2)
		for range 10 {
			f.hold(t, down, 15*time.Second, reasonLinked, 2)
			f.hold(t, up, 2*time.Second, reasonLinked, 2)
		}
		f.hold(t, func() { f.linked, f.notReady = false, errors.New("no certificate") }, time.Hour, reasonLinked, 2)
		f.hold(t, func() { f.notReady = nil }, lastingFoundLoss+2*time.Second, reasonLost, 3)
		f.hold(t, down, time.Hour, reasonLost, 3)
		f.hold(t, up, 5*time.Second, reasonLinked, 4)
		f.hold(t, down, lastingLoss+2*time.Second, reasonLost, 5)
		f.hold(t, func() { f.revoked = true }, 5*time.Second, reasonRevoked, 6)
		f.hold(t, func() { f.view = viewOf(1, false) }, time.Hour, "", 7)
	})
}

func TestAServersRestartWritesNothing(t *testing.T) {
	for count, away := range map[int]time.Duration{3: 40 * time.Second, 400: 80 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			f := startFleet(t, count)
			up := func() { f.linked = true }
			f.hold(t, up, time.Minute, reasonLinked, count)
			f.hold(t, func() { f.linked, f.notReady = false, errors.New("starting") }, 5*time.Second, reasonLinked, count)
			f.hold(t, func() { f.notReady = nil }, away, reasonLinked, count)
			f.hold(t, up, time.Hour, reasonLinked, count)
		})
	}
}

func TestAFleetsChangeIsNoStorm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 400
		f := startFleet(t, count)
		time.Sleep(lastingMassLoss + 4500*time.Millisecond)
		if got := locked(f, func() int { return f.writes }); got != 5*conditionsPerPass {
			t.Errorf("%d writes in five passes", got)
		}
		f.hold(t, func() {}, time.Minute, reasonNever, count)
	})
}
