package inbound

import (
	"net/netip"
	"sync"

	"culvert.dev/culvert/pkg/internal/refusal"
)

// Gate bounds the connections that have not yet said who they are or what they
// want. A nil Gate admits all.
type Gate struct {
	total, perSource int

	mu       sync.Mutex
	inside   int
	bySource map[netip.Addr]int
}

// NewGate returns a gate with the given limits; zero means no limit.
func NewGate(total, perSource int) *Gate {
	return &Gate{total: total, perSource: perSource, bySource: map[netip.Addr]int{}}
}

// Enter takes a place until leave is first called. It never waits: the error
// is a *refusal.Error with reason Limit.
func (g *Gate) Enter(source netip.Addr) (leave func(), err error) {
	if g == nil {
		return func() {}, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.perSource > 0 && g.bySource[source] >= g.perSource {
		from := "local sockets"
		if source.IsValid() {
			from = source.String()
		}
		return nil, refusal.New(refusal.Limit, "",
			"%d connections from %s are still in their handshake; retry, or raise --max-pending-per-source", g.perSource, from)
	}
	if g.total > 0 && g.inside >= g.total {
		return nil, refusal.New(refusal.Limit, "",
			"%d connections are still in their handshake; retry, or raise --max-pending", g.total)
	}
	g.inside++
	g.bySource[source]++
	return sync.OnceFunc(func() { g.leave(source) }), nil
}

func (g *Gate) leave(source netip.Addr) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.inside--
	if g.bySource[source]--; g.bySource[source] == 0 {
		delete(g.bySource, source)
	}
}
