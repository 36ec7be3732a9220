package links

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/statusapi"
)

const (
	roundPause = time.Second
	// Rounds grow to maxBatch agents while any of them move, and become rare while none does.
	maxBatch      = 100
	maxRoundPause = 10 * time.Minute
	// An agent that did not move is left alone for firstRest, and eight times as long after
	// each further time. When the replicas change, shortRest is enough.
	firstRest, shortRest, maxRest = 30 * time.Second, time.Hour, 7 * 24 * time.Hour
)

// load is how the links are spread over the replicas that serve.
type load struct{ own, all, replicas int }

// excess is how many links this replica should give up. A thirty-second over the mean is let be.
func (l load) excess() int {
	share := (l.all + l.replicas - 1) / l.replicas
	return max(0, l.own-share-share/32)
}

func (l load) hasRoom() bool { return l.own*l.replicas < l.all }

func (r *Registry) load() load {
	_, own := r.Count()
	l := load{own, own, 1}
	for _, p := range r.mesh.replicas.Get() {
		if session, greeting := p.linked(); session != nil && !greeting.Draining {
			l.all += p.count()
			l.replicas++
		}
	}
	return l
}

// balancer decides when to ask which agents to move. It does no I/O.
type balancer struct {
	due   time.Time
	batch int
	pause time.Duration
	rests map[*link.Session]rest
}

// rest is how long an agent that did not move is left alone.
type rest struct {
	since  time.Time
	length time.Duration
}

// restart is for a change of the replicas.
func (b *balancer) restart(due time.Time) {
	b.due, b.batch, b.pause = due, 1, roundPause
	for session, r := range b.rests {
		b.rests[session] = rest{r.since, min(r.length, shortRest)}
	}
}

// choose takes first the agents that have failed least, and of those the ones whose move costs the apiserver nothing.
func (b *balancer) choose(now time.Time, idle []*entry, excess int) []*entry {
	idle = slices.DeleteFunc(idle, func(e *entry) bool { return now.Sub(b.rests[e.session].since) < b.rests[e.session].length })
	cost := map[string]int{statusapi.ViaAPIServer: 1}
	slices.SortStableFunc(idle, func(x, y *entry) int {
		return cmp.Or(cmp.Compare(b.rests[x.session].length, b.rests[y.session].length), cost[x.way.Via]-cost[y.way.Via])
	})
	return idle[:min(len(idle), excess, b.batch)]
}

func (b *balancer) record(now time.Time, moved, stayed []*entry) {
	for _, e := range stayed {
		b.rests[e.session] = rest{now, min(max(8*b.rests[e.session].length, firstRest), maxRest)}
	}
	switch {
	case len(moved) > 0:
		b.batch, b.pause = min(2*len(moved), maxBatch), roundPause
	case len(stayed) > 0:
		b.batch, b.pause = 1, min(2*b.pause, maxRoundPause)
	}
	b.due = now.Add(b.pause - roundPause)
}

// balance moves idle links from this replica to those that have fewer, until ctx ends.
func (r *Registry) balance(ctx context.Context) {
	b := &balancer{rests: map[*link.Session]rest{}}
	var others []string
	for r.options.RebalanceAfter > 0 && sleep(ctx, roundPause) && !r.draining.Load() {
		if serving := slices.Sorted(slices.Values(r.Serving())); !slices.Equal(serving, others) {
			others = serving
			b.restart(time.Now().Add(r.options.RebalanceAfter))
		}
		maps.DeleteFunc(b.rests, func(session *link.Session, _ rest) bool { return session.Err() != nil })
		if len(others) == 0 {
			continue
		}
		r.closeLeftBehind()
		excess := r.load().excess()
		if excess == 0 || time.Now().Before(b.due) {
			continue
		}
		idle := slices.DeleteFunc(r.agents(), func(e *entry) bool { return !r.mayMove(e) })
		if chosen := b.choose(time.Now(), idle, excess); len(chosen) > 0 {
			moved, stayed := r.moveAgents(ctx, chosen)
			b.record(time.Now(), moved, stayed)
		}
	}
}
