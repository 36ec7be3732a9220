package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/server/internal/door"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

// standBy returns once a new process on old's host has shown that it can take over.
func (r *rig) standBy(old *replica, flags ...string) *replica {
	next := r.launchOn(old.host, old.nodeName, flags...)
	next.address = old.address
	r.await("the new process to stand by", old.sockets.process.HasStandby)
	return next
}

// call reaches a node's port through a door that speaks CONNECT.
func call(door net.Addr, node string, port uint16, header string) (net.Conn, error) {
	conn, err := net.Dial(door.Network(), door.String())
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: x\r\n%s\r\nping", hostPort(node, port), header)
	answer := bufio.NewReader(conn)
	response, err := http.ReadResponse(answer, &http.Request{Method: http.MethodConnect})
	if err == nil && response.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(response.Body)
		err = errors.New(string(body))
	}
	if err == nil {
		err = expect(answer, node+"ping")
	}
	if err != nil {
		conn.Close()
	}
	return conn, err
}

func TestAServerHandsOverWithNoStreamOrRequestLost(t *testing.T) {
	r := newRig(t)
	doors := []*net.UnixAddr{{Net: "unix", Name: filepath.Join(t.TempDir(), "one")}, {Net: "unix", Name: filepath.Join(t.TempDir(), "two")}}
	flags := []string{"--connect-socket", doors[0].Name, "--max-streams-per-link=100"}
	one, two := r.addReplica("one", flags...), r.addReplica("two", "--connect-socket", doors[1].Name, "--max-streams-per-link=100")
	a, _ := r.linkAgent("a", one), r.linkAgent("b", two)
	session := testkit.Must(a.Linked())

	// A caller at each replica reaches an agent at each, and new ones keep coming.
	var open []net.Conn
	var calls atomic.Int64
	var stops []func()
	for _, door := range doors {
		for _, node := range []string{"a", "b"} {
			open = append(open, testkit.Must(call(door, node, kubeletPort, "")))
			stops = append(stops, testkit.Go(t, func(ctx context.Context) {
				for ; ctx.Err() == nil; calls.Add(1) {
					conn, err := call(door, node, kubeletPort, "")
					if err != nil {
						t.Errorf("%s at %s: %v", node, filepath.Base(door.Name), err)
						return
					}
					conn.Close()
				}
			}))
		}
	}
	for range 3 {
		next := r.standBy(one, flags...)
		one.stop() // It would take two minutes if it kept anything.
		if next.links.ID() != one.links.ID() || next.ready() != nil {
			t.Fatalf("the new process is %s, and %v", next.links.ID(), next.ready())
		}
		one = next
		before := calls.Load()
		r.await("more calls", func() bool { return calls.Load() > before+20 || t.Failed() })
		for _, conn := range open {
			testkit.Check(t, echo(conn))
		}
	}
	for _, stop := range stops {
		stop()
	}
	if now, _ := a.Linked(); now != session {
		t.Error("the agent has a new session")
	}
	if seen := one.links.History("a"); seen.Handshakes != 4 {
		t.Errorf("the history has %d handshakes, want the first and one for each hand-over", seen.Handshakes)
	}
	one.stop()
	if _, err := os.Stat(doors[0].Name); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the last process left its socket: %v", err)
	}
}

func TestWhatCannotBeHandedOverIsServedUntilTheDrainTimeout(t *testing.T) {
	for _, timeout := range []string{"2m", "1s"} {
		r := newRig(t)
		old := r.startReplica("one", "--drain-timeout", timeout)
		r.linkAgent("a", old)
		kept := r.open(old, "a", "a") // As at the gRPC door, nothing joins it.
		next := r.standBy(old)
		stopped := old.stopSoon()
		r.await("the agent to reach the new process", func() bool {
			held := next.held(links.Node("a"))
			return held != nil && !held.Session.Piped()
		})
		if timeout == "1s" {
			if _, err := io.ReadAll(kept); err == nil {
				t.Error("the stream that was cut has an end of file")
			}
		} else {
			testkit.Check(t, echo(kept))
			late := r.open(old, "a", "a")
			testkit.Check(t, errors.Join(echo(late), late.Close(), kept.Close()))
		}
		testkit.Receive(t, stopped)
		r.await("the new process to forget the stream", func() bool { return next.held(links.Node("a")).Session.Streams() == 0 })
	}
}

func TestNewSettingsApplyToWhatIsHandedOver(t *testing.T) {
	r := newRig(t)
	door := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "door")}
	old := r.startReplica("one", "--connect-socket", door.Name)
	a := r.linkAgent("a", old)
	b := r.linkAgent("b", old)
	proxy, token := old.sockets.tcp[&old.proxyPort].Addr(), "Proxy-Authorization: Bearer node-ports\r\n"
	stays := testkit.Must(call(proxy, "a", exporterPort, token))
	ends := map[string]net.Conn{
		"to a node that is now revoked": testkit.Must(call(proxy, "b", exporterPort, token)),
		"at a door that is now shut":    testkit.Must(call(door, "a", kubeletPort, "")),
	}
	next := r.standBy(old, "--revoked-nodes=b", "--link-resume-window=7m")
	old.stop()
	for _, session := range []*link.Session{testkit.Must(a.Linked()), next.held(links.Node("a")).Session} {
		if window := session.ResumeWindow(); window != 7*time.Minute {
			t.Errorf("the resume window is %s", window)
		}
	}
	testkit.Check(t, echo(stays))
	for name, conn := range ends {
		if _, err := io.ReadAll(conn); err == nil {
			t.Errorf("the stream %s was not reset", name)
		}
	}
	r.await("b to be unlinked", func() bool { _, err := b.Linked(); return err != nil })
}

func TestAStandbyThatCameTooLateKeepsItsSocket(t *testing.T) {
	r := newRig(t)
	door := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "door")}
	old := r.startReplica("one", "--connect-socket", door.Name, "--shutdown-grace=1m")
	r.linkAgent("a", old)
	path := r.open(old, "a", "a")
	go old.stop()
	r.await("the old process to stop by itself", old.links.Draining)
	next := r.standBy(old, "--connect-socket", door.Name)
	path.Close()
	r.await("the agent to link to the new one", func() bool { return next.held(links.Node("a")) != nil })
	testkit.Must(call(door, "a", kubeletPort, "")).Close()
}

func TestAStandbyThatIsStoppedChangesNothing(t *testing.T) {
	r := newRig(t)
	old := r.startReplica("one")
	r.linkAgent("a", old)
	path := r.open(old, "a", "a")
	next := r.standBy(old)
	next.stop() // As in a rollback.
	r.await("the old process to notice", func() bool { return !old.sockets.process.HasStandby() })
	testkit.Check(t, echo(path))
	r.open(old, "a", "a")
}

func TestAnOldProcessDoesNotOutliveAnUninstall(t *testing.T) {
	r := newRig(t)
	old := r.startReplica("one")
	testkit.Must(r.tryOpen(old, request(door.GRPC, "127.0.0.1", uint16(testkit.Listen(t).Addr().(*net.TCPAddr).Port))))
	next := r.standBy(old)
	stopped := old.stopSoon()
	r.await("the hand-over", next.active.Load)
	next.stop()
	testkit.Receive(t, stopped)
}

func TestARecalledAgentDoesNotGiveUpItsStreamsForAnotherReplica(t *testing.T) {
	r := newRig(t)
	old, front := r.startReplica("one"), testkit.Listen(t)
	other := r.startReplica("two") // It cannot relay, as it knows of no other.
	a := r.linkAgent("a", old)
	path := r.open(old, "a", "a")
	a.target.Set(&replica{address: front.Addr().(*net.TCPAddr).AddrPort()})
	r.standBy(old)
	stopped := old.stopSoon()
	for range 2 { // The second dial shows what became of the first.
		near, far := testkit.Must(front.Accept()), testkit.Must(net.Dial("tcp", other.address.String()))
		go link.Join(near, far)
	}
	testkit.Check(t, echo(path))
	a.target.Set(old)
	path.Close()
	testkit.Receive(t, stopped)
}

func TestCallersOfTheOldProcessAreServedFromTheFirstMoment(t *testing.T) {
	r := newRig(t)
	old := r.startReplica("one")
	r.linkAgent("a", old)
	for range 5 {
		kept, next := r.open(old, "a", "a"), r.standBy(old)
		stopped := old.stopSoon()
		for !old.links.Linked(links.Node("any, once it hands over")) {
			runtime.Gosched()
		}
		testkit.Check(t, errors.Join(r.open(old, "a", "a").Close(), kept.Close()))
		testkit.Receive(t, stopped)
		old = next
	}
}

// stopSoon begins to stop the process.
func (p *replica) stopSoon() (stopped <-chan struct{}) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		p.stop()
	}()
	return done
}
