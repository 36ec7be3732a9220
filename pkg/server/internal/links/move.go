package links

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/statusapi"
)

// An agent moves as it does from a stopping replica: it starts a new session elsewhere.
// Nothing resumes the old one, so that must have no stream, and get none meanwhile.
const (
	// moveTime is how long an agent has to move, and so how long an open may wait for that.
	moveTime = 3 * time.Second
	// inFlightTime covers an announcement's way to another replica, and an open's way back.
	inFlightTime = 200 * time.Millisecond
	// steerTime is how long replicas choose where an agent that was asked may link. An
	// older one finishes its attempt even if the request is withdrawn.
	steerTime = 20 * time.Second
	// moveSpread and maxReturns bound the attempts of an agent that cannot move.
	moveSpread = 500 * time.Millisecond
	maxReturns = 3
	movePoll   = 10 * time.Millisecond
)

var errNotHere = &link.Error{Code: link.CodeLimit, Message: "the link is to move only to a replica that has fewer, and not through the apiserver if it came directly"}

// move is the latest request that an agent link to another replica.
type move struct {
	asked   atomic.Pointer[time.Time]
	returns atomic.Int32 // how often the agent has come here again since
}

func (m *move) askedAt() time.Time {
	if at := m.asked.Load(); at != nil {
		return *at
	}
	return time.Time{}
}

func (l Location) moving() bool { return time.Since(l.askedAt) < moveTime }

// Find is Locate for a caller that will open a stream. It leaves out agents that are
// moving, and waits for them if there is no other.
func (r *Registry) Find(ctx context.Context, peer Peer) []Location {
	for {
		found := r.Locate(peer)
		if !slices.ContainsFunc(found, Location.moving) {
			return found
		}
		if found = slices.DeleteFunc(found, Location.moving); len(found) > 0 || !sleep(ctx, movePoll) {
			return found
		}
	}
}

// moveAgents asks those that still have no stream to link to another replica, and returns
// once each has done so or has had its time.
func (r *Registry) moveAgents(ctx context.Context, agents []*entry) (moved, stayed []*entry) {
	began := time.Now()
	for _, e := range agents {
		e.move.asked.Store(&began)
		e.move.returns.Store(0)
		r.announce(e.id)
	}
	sleep(ctx, inFlightTime)

	request := r.greeting()
	request.Draining, request.Spread = true, moveSpread
	var pending []*entry
	for _, e := range agents {
		if e.session.Streams() > 0 || e.session.Notify(request.Meta()) != nil {
			e.move.asked.Store(nil)
			r.announce(e.id)
			continue
		}
		r.report("asked_to_move", e.id, nil)
		pending = append(pending, e)
	}
	for len(pending) > 0 && sleep(ctx, movePoll) {
		pending = slices.DeleteFunc(pending, func(e *entry) bool {
			switch {
			case r.hasMoved(e):
				moved = append(moved, e)
			case e.move.returns.Load() < maxReturns && time.Since(began) < moveTime-inFlightTime:
				return false
			default:
				if stayed = append(stayed, e); !r.draining.Load() {
					greet([]*entry{e}, r.greeting())
				}
			}
			return true
		})
	}
	return moved, stayed
}

// mayMove is false for a stock konnectivity agent too, which has no chain and takes no notice.
func (r *Registry) mayMove(e *entry) bool {
	return e.chain != nil && e.session.Streams() == 0 && e.session.State() == link.Connected &&
		!e.session.Piped() && !isDraining(e.location()) && !r.hasMoved(e)
}

func (r *Registry) hasMoved(e *entry) bool {
	asked := e.move.askedAt()
	return !asked.IsZero() && r.linkedElsewhere(e.id).After(asked)
}

// closeLeftBehind ends the sessions of agents that have moved, once they have no stream.
func (r *Registry) closeLeftBehind() {
	for _, e := range r.agents() {
		if r.hasMoved(e) && time.Since(r.linkedElsewhere(e.id)) > inFlightTime && e.session.Streams() == 0 {
			e.session.Close(&link.Error{Code: link.CodeReplaced, Message: "the agent has moved to a replica with fewer links"})
		}
	}
}

// steer refuses the new session of an agent that was asked to move, unless the move evens
// out the replicas. So no link goes back and forth, even if some replica can get none.
func (r *Registry) steer(id id, hello link.Meta) *link.Error {
	for _, held := range r.Locate(id.Peer) {
		switch {
		case held.id != id, time.Since(held.askedAt) > steerTime, held.Session.State() != link.Connected:
		case held.Replica == "":
			if e := r.get(id); e != nil {
				e.move.returns.Add(1)
			}
			held.Session.Ping() // In case this is the successor of an agent that lost power.
			return errNotHere
		case !slices.Contains(r.Serving(), held.Replica):
		case hello[protocol.ViaKey] == statusapi.ViaAPIServer && held.Via != statusapi.ViaAPIServer, !r.load().hasRoom():
			return errNotHere
		}
	}
	return nil
}

// sleep reports whether ctx has lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
