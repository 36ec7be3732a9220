package links

import (
	"slices"

	"culvert.dev/culvert/pkg/internal/memberapi"
	"culvert.dev/culvert/pkg/internal/pki"
)

// Peer is who is at the other end of a link, as its certificate says. The role is
// part of it, since a node, a member and a replica may all have the same name.
type Peer struct {
	Role pki.Role
	Name string
}

// Node is the peer that a node's agent links as.
func Node(name string) Peer { return Peer{pki.Agent, name} }

// Member is the peer that each agent of a member cluster links as.
func Member(name string) Peer { return Peer{pki.Member, name} }

// id tells one link from another. A member has one for each of its agents, and
// a node one for each of a Deployment's replicas on it.
type id struct {
	Peer
	instance string
}

// wireName is how opens and announcements name an agent. They have only a field
// for a node's name, so a member's agent goes by one that no node can have.
func (i id) wireName() string {
	if i.Role == pki.Member {
		return memberapi.LinkName(i.Name, i.instance)
	}
	return i.Name
}

// parseWireName undoes wireName.
func parseWireName(name string) id {
	if member, instance, ok := memberapi.ParseLinkName(name); ok {
		return id{Member(member), instance}
	}
	return id{Peer: Node(name)}
}

// table holds a value for each link, and finds all of one peer's. It needs its owner's lock.
type table[T any] map[Peer][]row[T]

type row[T any] struct {
	instance string
	value    T
}

// get returns the zero T for a link that is not in the table.
func (t table[T]) get(id id) (value T) {
	for _, row := range t[id.Peer] {
		if row.instance == id.instance {
			return row.value
		}
	}
	return value
}

func (t table[T]) put(id id, value T) {
	t.remove(id)
	t[id.Peer] = append(t[id.Peer], row[T]{id.instance, value})
}

func (t table[T]) remove(id id) {
	t[id.Peer] = slices.DeleteFunc(t[id.Peer], func(r row[T]) bool { return r.instance == id.instance })
	if len(t[id.Peer]) == 0 {
		delete(t, id.Peer)
	}
}

// appendValues copies out those of one peer, which then stay good without the lock.
func (t table[T]) appendValues(values []T, peer Peer) []T {
	for _, row := range t[peer] {
		values = append(values, row.value)
	}
	return values
}
