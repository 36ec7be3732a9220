package server

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/link"
)

func TestAnAgentLeavesAStoppingRelayAndKeepsItsStreams(t *testing.T) {
	r := newRig(t, "owner", "relay")
	owner, relay := r.replicas[0], r.replicas[1]
	a := r.linkAgent("a", owner)
	path := r.open(owner, "a", "a")
	a.target.Set(relay)
	a.identity.credentials.Set(r.ca.Credentials(pki.Agent, "a", "uid-a"))
	r.await("the link to be relayed", relay.mesh.Relaying)

	a.target.Set(owner)
	relay.draining.Store(true)
	r.await("the agent to leave the relay", func() bool {
		relay.guests.Greet(relay.greeting()) // again, in case the renewal had not finished
		return !relay.mesh.Relaying()
	})
	if err := echo(path); err != nil {
		t.Errorf("the stream did not survive: %v", err)
	}
}

func TestARelayEndsWithTheOwnersConnection(t *testing.T) {
	r := newRig(t, "owner", "relay")
	relay := r.replicas[1]
	socket, err := net.Dial("tcp", relay.address.String())
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	conn := tls.Client(socket, pki.ClientTLS(r.ca.Credentials(pki.Agent, "a", "uid-a"), "owner"))
	if err := conn.HandshakeContext(t.Context()); err != nil || !relay.mesh.Relaying() {
		t.Fatalf("the handshake was not relayed: %v", err)
	}

	// This is no hello, so the owner hangs up. The caller never does.
	conn.Write([]byte{0x03, 0})
	io.Copy(io.Discard, conn)
	r.await("the relay to end", func() bool { return !relay.mesh.Relaying() })
}

func TestACrashedAgentsStreamsEndWhenItsSuccessorLinksElsewhere(t *testing.T) {
	r := newRig(t, "first", "second")
	first, second := r.replicas[0], r.replicas[1]
	socket, err := net.Dial("tcp", first.address.String())
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	conn := tls.Client(socket, pki.ClientTLS(r.ca.Credentials(pki.Agent, "a", "uid-a"), ""))
	session, err := link.Connect(t.Context(), conn, nil, nil, &link.Config{OnStream: func(_ *link.Session, stream *link.Stream) {
		stream.Confirm()
		io.WriteString(stream, "a")
	}})
	if err != nil {
		t.Fatal(err)
	}
	defer session.Close(nil)
	r.await("the agent to link", func() bool { return first.agents.Get("a") != nil })
	path := r.open(first, "a", "a")

	socket.Close()
	r.await("the session to be suspended", func() bool { return first.agents.Get("a") == nil })
	r.linkAgent("a", second)
	_, err = path.Read(make([]byte, 1))
	if why, ok := errors.AsType[*link.Error](err); !ok || why.Code != link.CodeReplaced {
		t.Errorf("the stream ended with %v, want it replaced", err)
	}
}
