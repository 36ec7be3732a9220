package server

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

func TestAnAgentLeavesAStoppingRelayAndKeepsItsStreams(t *testing.T) {
	r := newRig(t, "owner", "relay")
	owner, relay := r.replicas[0], r.replicas[1]
	a := r.linkAgent("a", owner)
	path := r.open(owner, "a", "a")
	a.target.Set(relay)
	a.identity.credentials.Set(r.ca.Credentials(pki.Agent, "a", "uid-a"))
	r.await("the link to be relayed", func() bool { return relay.links.Relays() > 0 })

	a.target.Set(owner)
	r.await("the agent to leave the relay", func() bool {
		relay.links.Drain() // again, in case the renewal had not finished
		return relay.links.Relays() == 0
	})
	if err := echo(path); err != nil {
		t.Errorf("the stream did not survive: %v", err)
	}
}

func TestARelayEndsWithTheOwnersConnection(t *testing.T) {
	r := newRig(t, "owner", "relay")
	relay := r.replicas[1]
	socket, err := net.Dial("tcp", relay.address.String())
	testkit.Check(t, err)
	defer socket.Close()
	conn := tls.Client(socket, pki.ClientTLS(r.ca.Credentials(pki.Agent, "a", "uid-a"), "tunnel.example.com", r.replicas[0].links.ID()))
	if err := conn.HandshakeContext(t.Context()); err != nil || relay.links.Relays() == 0 {
		t.Fatalf("the handshake was not relayed: %v", err)
	}

	// This is no hello, so the owner hangs up. The caller never does.
	conn.Write([]byte{0x03, 0})
	io.Copy(io.Discard, conn)
	r.await("the relay to end", func() bool { return relay.links.Relays() == 0 })
}

// mutable loses what is written to it once muted, as a host that lost power would.
type mutable struct {
	net.Conn
	muted atomic.Bool
}

func (m *mutable) Write(b []byte) (int, error) {
	if m.muted.Load() {
		return len(b), nil
	}
	return m.Conn.Write(b)
}

// linkByHand links node a's agent with no linkclient, so that nothing resumes its
// session, and with heartbeats too rare for the replica to miss them.
func (r *rig) linkByHand(at *replica, previous *link.Session) (*mutable, *link.Session) {
	socket, err := net.Dial("tcp", at.address.String())
	testkit.Check(r, err)
	r.Cleanup(func() { socket.Close() })
	line := &mutable{Conn: socket}
	conn := tls.Client(line, pki.ClientTLS(r.ca.Credentials(pki.Agent, "a", "uid-a"), "", ""))
	session, err := link.Connect(r.Context(), conn, previous, nil, &link.Config{Heartbeat: 10 * time.Minute, OnStream: func(_ *link.Session, stream *link.Stream) {
		stream.Confirm()
		io.WriteString(stream, "a")
		io.Copy(stream, stream)
	}})
	testkit.Check(r, err)
	r.Cleanup(func() { session.Close(nil) })
	r.await("the agent to link", func() bool { return at.held(links.Node("a")) != nil })
	return line, session
}

func TestBothEndsWaitForTheServersResumeWindow(t *testing.T) {
	r := newRig(t)
	at := r.startReplica("one", "--link-resume-window=3s")
	line, session := r.linkByHand(at, nil)
	path := r.open(at, "a", "a")

	line.Close()
	r.await("the stream to be shown as waiting", func() bool { return at.describeLinks()[0].WaitingStreams == 1 })
	line, _ = r.linkByHand(at, session)
	testkit.Check(t, echo(path))

	line.Close()
	_, err := io.ReadAll(path)
	r.await("the agent to give up", func() bool { return session.Err() != nil })
	for side, err := range map[string]error{"caller": err, "agent": session.Err()} {
		if err == nil || !strings.Contains(err.Error(), "within 3s") {
			t.Errorf("the %s got %v", side, err)
		}
	}
}

func TestAnAgentDoesNotWaitForAReplicaThatItHasLeft(t *testing.T) {
	r := newRig(t)
	stopping, other := r.startReplica("one", "--link-resume-window=1h"), r.startReplica("two")
	front := testkit.Listen(t)
	a := r.startAgent("a", r.ca.Credentials(pki.Agent, "a", "uid-a"), &replica{address: front.Addr().(*net.TCPAddr).AddrPort()})
	near, far := testkit.Must(front.Accept()), testkit.Must(net.Dial("tcp", stopping.address.String()))
	defer far.Close()
	go io.Copy(near, far)
	go io.Copy(far, near)
	var left *link.Session
	r.await("the link", func() bool {
		left, _ = a.Linked()
		return left != nil && stopping.held(links.Node("a")) != nil
	})

	a.target.Set(other)
	testkit.Check(t, stopping.held(links.Node("a")).Session.Notify(protocol.Greeting{Draining: true}.Meta()))
	r.await("the agent to move", func() bool { return other.held(links.Node("a")) != nil })
	near.Close()
	r.await("the old session to end", func() bool { return left.State() == link.Closed })
}

func TestACrashedAgentsStreamsEndWhenItsSuccessorLinksElsewhere(t *testing.T) {
	for name, crash := range map[string]func(*rig, *mutable){
		"its connection closed": func(r *rig, line *mutable) {
			line.Close()
			r.await("the session to be suspended", func() bool { return r.replicas[0].held(links.Node("a")) == nil })
		},
		"it went silent": func(_ *rig, line *mutable) { line.muted.Store(true) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "first", "second")
			first, second := r.replicas[0], r.replicas[1]
			line, _ := r.linkByHand(first, nil)
			path := r.open(first, "a", "a")

			crash(r, line)
			r.linkAgent("a", second)
			r.await("the old session to end", func() bool { return first.sessions() == 0 })
			_, err := path.Read(make([]byte, 1))
			if why, ok := errors.AsType[*link.Error](err); !ok || why.Code != link.CodeReplaced {
				t.Errorf("the stream ended with %v, want it replaced", err)
			}
		})
	}
}
