package links

import (
	"slices"

	"culvert.dev/culvert/pkg/internal/link"
)

// A Deployment's pod cannot hand its streams over, so it serves them for a while. That would hold up
// a node's drain or an uninstall, so it does it only when a pod of another revision takes its place.

// Replaced reports whether a replica of another revision serves. One that names none does not
// count: a DaemonSet's has no need of the wait, and an older release's cannot start beside this one.
func (r *Registry) Replaced() bool {
	own := r.options.Revision
	return own != "" && slices.ContainsFunc(r.mesh.replicas.Get(), func(p *replica) bool {
		session, greeting := p.linked()
		return session != nil && !greeting.Draining && greeting.Revision != "" && greeting.Revision != own
	})
}

// AgentStreams counts the streams on the agents' links, those of other replicas' callers included.
func (r *Registry) AgentStreams() (count int) {
	for _, e := range r.agents() {
		count += e.session.Streams()
	}
	return count
}

// answerDrain tells a member's stopping agent to stay, if it was replaced and others still serve.
// Once replaced is true it stays so, since a rollback brings the agent's own revision back.
func (r *Registry) answerDrain(member Peer, session *link.Session, replaced bool) (stillReplaced bool) {
	others, own := slices.DeleteFunc(r.Locate(member), isDraining), wayOf(session).Revision
	replaced = replaced || slices.ContainsFunc(others, func(l Location) bool { return l.Revision != own })
	if replaced && len(others) > 0 {
		greeting := r.greeting()
		greeting.Stay = true
		_ = session.Notify(greeting.Meta()) // It asks again.
	}
	return replaced
}

// withoutDraining leaves out a member's stopping agents, unless it has no other.
func withoutDraining(agents []Location) []Location {
	if !slices.ContainsFunc(agents, func(l Location) bool { return !isDraining(l) }) {
		return agents
	}
	return slices.DeleteFunc(agents, isDraining)
}

func isDraining(l Location) bool { return l.Health.Draining }
