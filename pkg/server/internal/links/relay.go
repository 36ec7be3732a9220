package links

import (
	"context"
	"errors"
	"net"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/socket"
)

const (
	relayDialTimeout = time.Second
	// relayLinger is how long a relayed caller has to read the owner's last bytes.
	relayLinger = time.Second
)

// Relay is for an agent that wants to resume a session of another replica, its
// owner. It connects to that replica, and returns a function that carries a
// connection's raw bytes there until that, the owner or its context ends. It returns nil if the owner is
// this replica or out of reach, or if this one is stopping.
func (r *Registry) Relay(ctx context.Context, owner string) func(context.Context, net.Conn) {
	if r.draining.Load() {
		return nil
	}
	for _, p := range r.mesh.replicas.Get() {
		session, greeting := p.linked()
		if session == nil || greeting.Replica != owner || session.State() != link.Connected {
			continue
		}
		dialer := net.Dialer{Timeout: relayDialTimeout, KeepAlive: -1}
		far, err := dialer.DialContext(ctx, "tcp", p.endpoint.address.String())
		if err != nil {
			return nil
		}
		socket.UseBBR(far)
		return func(serving context.Context, near net.Conn) {
			r.relays.Add(1)
			defer r.relays.Add(-1)
			defer context.AfterFunc(serving, func() { socket.Reset(near) })()
			relay(r.options.Budget, near, far, session)
		}
	}
	return nil
}

// Relays counts the agents that reach another replica through this one.
func (r *Registry) Relays() int { return int(r.relays.Load()) }

// relay ends with the link to the owner: this host acknowledges an older agent's
// heartbeats, so that one could not tell that the owner was gone.
func relay(budget *link.Budget, near, far net.Conn, toOwner *link.Session) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		_, _, _ = budget.Join(relayed{near}, far)
	}()
	select {
	case <-done:
	case <-toOwner.Done():
		if !errors.Is(toOwner.Err(), link.ErrHandedOver) { // Else the owner asks the agent to redial.
			socket.Reset(near)
			socket.Reset(far)
		}
		<-done
	}
}

// relayed is the caller's side of a relay.
type relayed struct{ net.Conn }

func (r relayed) NetConn() net.Conn { return r.Conn }

// CloseWrite means that the owner has hung up. Nothing else limits a caller
// that stays: it has left the gate, and the link port has no TCP keepalive.
func (r relayed) CloseWrite() error {
	_ = socket.CloseWrite(r.Conn) // A WebSocket cannot, and ends at the deadline.
	return r.SetReadDeadline(time.Now().Add(relayLinger))
}
