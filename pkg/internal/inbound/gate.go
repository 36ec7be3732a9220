package inbound

import (
	"cmp"
	"math"
	"net/netip"

	"culvert.dev/culvert/pkg/internal/refusal"
)

// Gate bounds the connections that have not yet said who they are or what they
// want. A nil Gate admits all.
type Gate struct {
	total, perSource int
	inside           Counts[sourceKey]
}

// sourceKey stands for one source, or for all together.
type sourceKey struct {
	source netip.Addr
	all    bool
}

// NewGate returns a gate with the given limits; zero means no limit.
func NewGate(total, perSource int) *Gate {
	return &Gate{total: cmp.Or(total, math.MaxInt), perSource: cmp.Or(perSource, math.MaxInt)}
}

// Enter takes a place until leave is first called. It never waits: the error
// is a *refusal.Error with reason Limit.
func (g *Gate) Enter(source netip.Addr) (leave func(), err error) {
	if g == nil {
		return func() {}, nil
	}
	leave, full := g.inside.Take(Quota[sourceKey]{sourceKey{source: source}, g.perSource, 1}, Quota[sourceKey]{sourceKey{all: true}, g.total, 1})
	switch {
	case leave != nil:
		return leave, nil
	case full == 0:
		from := "local sockets"
		if source.IsValid() {
			from = source.String()
		}
		return nil, refusal.New(refusal.Limit, "",
			"%d connections from %s are still in their handshake; retry, or raise --max-pending-per-source", g.perSource, from)
	}
	return nil, refusal.New(refusal.Limit, "", "%d connections are still in their handshake; retry, or raise --max-pending", g.total)
}
