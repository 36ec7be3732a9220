package handover

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"strings"
	"testing"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/pki/pkitest"
	"culvert.dev/culvert/test/testkit"
)

type host struct {
	*testing.T
	name string
	ca   *pkitest.CA
}

func newHost(t *testing.T) host { return host{t, rand.Text(), pkitest.New(t)} }

func (h host) newProcess() *Process {
	p := New(pki.Agent, h.name, "a")
	h.Cleanup(func() { p.Close() })
	return p
}

func (h host) listen(p *Process) net.Listener {
	return testkit.Must(p.Listen(h.Context(), "door", func() (net.Listener, error) { return net.Listen("tcp", "127.0.0.1:0") }))
}

// startActive returns a process with one listener, and a function that kills it.
func (h host) startActive() (p *Process, door net.Listener, kill func()) {
	if p = h.newProcess(); !p.Claim() {
		h.Fatal("another process is active")
	}
	door = h.listen(p)
	stop := testkit.Go(h, func(ctx context.Context) { p.Serve(ctx, h.ca.Credentials(pki.Agent, "a", "")) })
	return p, door, func() { p.Close(); stop() }
}

type outcome struct {
	door     net.Listener
	state    string
	tookOver bool
}

// startStandby returns the outcome when the process is active, and what it has logged.
func (h host) startStandby(p *Process, credentials pki.Credentials, prove func() error) (<-chan outcome, func(string) bool) {
	ctx, logs := testkit.RecordLogs(h)
	done := make(chan outcome, 1)
	go func() {
		var got outcome
		serving, _ := p.StandBy(ctx, Standby{
			Credentials: credentials,
			Prove:       func(context.Context) error { return prove() },
			Prepare:     func(context.Context) error { got.door = h.listen(p); return nil },
			Receive:     func(from *link.Receiver) { got.state = channel.Read[string](from.Channel) },
		})
		if got.tookOver = serving != nil; got.tookOver {
			serving()
		}
		done <- got
	}()
	return done, func(text string) bool { return strings.Contains(logs.String(), text) }
}

func works() error { return nil }

func TestAConnectionInTheQueueReachesTheNextProcess(t *testing.T) {
	for _, killed := range []bool{false, true} {
		h := newHost(t)
		old, door, kill := h.startActive()
		next := h.newProcess()
		done, _ := h.startStandby(next, h.ca.Credentials(pki.Agent, "a", ""), works)
		testkit.Await(t, "a standby", old.HasStandby)
		queued := testkit.Must(net.Dial("tcp", door.Addr().String()))
		defer queued.Close()

		to := old.Begin(t.Context())
		old.Close()
		if channel.Write(to.Channel, "state"); killed {
			to.Channel.Flush()
			kill()
		} else {
			to.Finish(t.Context())
		}
		got := testkit.Receive(t, done)
		if got.tookOver == killed || got.state != "state" {
			t.Errorf("killed: %t; got %+v", killed, got)
		}
		if accepted := testkit.Must(got.door.Accept()); accepted.RemoteAddr().String() != queued.LocalAddr().String() {
			t.Errorf("accepted %s", accepted.RemoteAddr())
		}
		if !next.Claim() || h.newProcess().Claim() {
			t.Error("the new process is not the active one")
		}
	}
}

func TestOnlyThisNodesOwnProcessGetsItsSockets(t *testing.T) {
	h := newHost(t)
	for name, credentials := range map[string]pki.Credentials{
		"another node": h.ca.Credentials(pki.Agent, "b", ""),
		"another role": h.ca.Credentials(pki.Server, "a", ""),
		"another CA":   pkitest.New(t).Credentials(pki.Agent, "a", ""),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := host{t, rand.Text(), h.ca}
			old, _, _ := h.startActive()
			done, logged := h.startStandby(h.newProcess(), credentials, works)
			if got := testkit.Receive(t, done); got.door != nil || old.HasStandby() || !logged("starting afresh") {
				t.Errorf("got %+v", got)
			}
		})
	}
}

func TestAProcessThatReadsAnotherFormatSaysSoAndStartsAfresh(t *testing.T) {
	h := newHost(t)
	old, _, _ := h.startActive()
	next := h.newProcess()
	next.format++
	done, logged := h.startStandby(next, h.ca.Credentials(pki.Agent, "a", ""), works)
	if got := testkit.Receive(t, done); got.tookOver || !logged("another format: 1, and this release reads 2") || old.Begin(t.Context()) != nil {
		t.Errorf("got %+v", got)
	}
}

func TestNothingIsHandedToAProcessThatHasNotProvedItself(t *testing.T) {
	h := newHost(t)
	old, _, kill := h.startActive()
	done, logged := h.startStandby(h.newProcess(), h.ca.Credentials(pki.Agent, "a", ""), func() error { return errors.New("cannot link") })
	testkit.Await(t, "the cause in the log", func() bool { return logged("cannot link") })
	if old.Begin(t.Context()) != nil {
		t.Error("a hand-over began")
	}
	kill()
	testkit.Receive(t, done)
}

func TestASecondStandbyWaitsForItsTurn(t *testing.T) {
	h := newHost(t)
	credentials := h.ca.Credentials(pki.Agent, "a", "")
	old, _, _ := h.startActive()
	second, third := h.newProcess(), h.newProcess()
	done, _ := h.startStandby(second, credentials, works)
	testkit.Await(t, "a standby", old.HasStandby)
	_, logged := h.startStandby(third, credentials, works)
	testkit.Await(t, "the third to be turned away", func() bool { return logged(errBusy.Error()) })

	to := old.Begin(t.Context())
	old.Close()
	channel.Write(to.Channel, "state")
	to.Finish(t.Context())
	testkit.Receive(t, done)
	testkit.Go(t, func(ctx context.Context) { second.Serve(ctx, credentials) })
	testkit.Await(t, "the third to stand by for the second", second.HasStandby)
}

func TestAProcessThatPassesAHandshakeOnGetsNothing(t *testing.T) {
	h := newHost(t)
	old, _, _ := h.startActive()
	next := New(pki.Agent, rand.Text(), "a")
	between := testkit.Must(net.Listen("unix", next.name))
	defer between.Close()
	go func() { link.Join(testkit.Must(between.Accept()), testkit.Must(net.Dial("unix", old.name))) }()
	_, err := next.attach(t.Context(), h.ca.Credentials(pki.Agent, "a", ""))
	testkit.WantError(t, err, "tls:")
}
