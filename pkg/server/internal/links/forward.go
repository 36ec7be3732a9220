package links

import (
	"context"
	"errors"
	"maps"
	"net/netip"

	"culvert.dev/culvert/pkg/internal/link"
)

// sourceKey, in the metadata of a forwarded stream, gives the caller whose share it counts against.
const sourceKey = "source"

func errAgentLeft() *link.Error {
	return &link.Error{Code: link.CodeLinkLost, Message: "its agent has just left the replica that held it"}
}

// serveReplica takes each stream that another replica opens.
func (r *Registry) serveReplica(session *link.Session, stream *link.Stream) {
	if stream.Target().Meta[watchKey] != watchAgents {
		r.forward(stream)
		return
	}
	defer stream.Close()
	defer context.AfterFunc(r.retired, func() { _ = stream.Close() })()
	stream.Confirm()
	_ = r.writeAnnouncements(stream, session.Done()) // The subscriber notices, and asks again.
}

// forward joins another replica's stream to an agent at this one.
func (r *Registry) forward(near *link.Stream) {
	target := near.Target()
	agent := r.get(parseWireName(target.Node))
	if agent == nil || !agent.session.Up() {
		near.Reset(errAgentLeft())
		return
	}
	leave, why := r.takeShare(target)
	if why != nil {
		near.Reset(why)
		return
	}
	defer leave()
	target.Meta = maps.Clone(target.Meta)
	delete(target.Meta, sourceKey)
	r.join(near, agent.session, target)
}

// takeShare counts a forwarded stream against its caller. One without a source is the apiserver's.
func (r *Registry) takeShare(target link.Target) (leave func(), why *link.Error) {
	source, err := netip.ParseAddr(target.Meta[sourceKey])
	if err != nil {
		return func() {}, nil
	}
	return r.options.Shares.Take(parseWireName(target.Node).Peer, source, 2) // One place for each link that it passes.
}

// join passes on the caller's first bytes at once, and the agent's answer when it comes.
func (r *Registry) join(near *link.Stream, to *link.Session, target link.Target) {
	far, err := to.Open(target)
	if err != nil {
		why, ok := errors.AsType[*link.Error](err)
		if !ok {
			why = &link.Error{Code: link.CodeLinkLost, Message: err.Error()}
		}
		near.Reset(why)
		return
	}
	_, _, _ = r.forwards.Join(link.NoNote, near, far) // The replica that the caller came to reports the outcome.
}

// resumeForward goes on with a join of the old process, even beyond its caller's share.
func (r *Registry) resumeForward(join link.Inherited[struct{}]) {
	near, _ := join.Caller.(*link.Stream) // join was given no other kind.
	if leave, why := r.takeShare(near.Target()); why == nil {
		defer leave()
	}
	_, _, _ = r.forwards.Resume(link.NoNote, join)
}

// servePredecessor takes the streams of callers that the old process still serves.
func (r *Registry) servePredecessor(_ *link.Session, near *link.Stream) {
	target := near.Target()
	agents := r.Locate(parseWireName(target.Node).Peer)
	if len(agents) == 0 {
		near.Reset(errAgentLeft())
		return
	}
	target.Node = agents[0].id.wireName()
	r.join(near, agents[0].Session, target)
}
