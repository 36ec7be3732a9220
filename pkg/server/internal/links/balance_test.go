package links

import (
	"slices"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/statusapi"
)

func TestEveryMoveNarrowsTheGap(t *testing.T) {
	for replicas := 2; replicas <= 5; replicas++ {
		for all := range 200 {
			for from := range all + 1 {
				for to := range all + 1 - from {
					if (load{from, all, replicas}).excess() > 0 && (load{to, all, replicas}).hasRoom() && from-to < 2 {
						t.Fatalf("of %d links at %d replicas, one moves from %d to %d", all, replicas, from, to)
					}
				}
			}
		}
	}
}

// asksInVain runs a balancer whose agents never move, and returns how often it asked them.
func asksInVain(agents int, span, replicasChangeEvery time.Duration) (asks int) {
	var idle []*entry
	for range agents {
		idle = append(idle, &entry{session: &link.Session{}})
	}
	b, start := &balancer{rests: map[*link.Session]rest{}}, time.Unix(1e9, 0)
	for passed := time.Duration(0); passed < span; passed += roundPause {
		now := start.Add(passed)
		if passed%replicasChangeEvery == 0 {
			b.restart(now)
		}
		if now.Before(b.due) {
			continue
		}
		if chosen := b.choose(now, slices.Clone(idle), agents); len(chosen) > 0 {
			asks += len(chosen)
			b.record(now, nil, chosen)
		}
	}
	return asks
}

func TestAgentsThatCannotMoveAreSeldomAsked(t *testing.T) {
	const day, never = 24 * time.Hour, 1000 * time.Hour
	for _, c := range []struct {
		agents       int
		span, change time.Duration
		most         int
	}{
		{1, day, never, 5},
		{1, 7 * day, never, 6},
		{1, day, time.Minute, 27},
		{1000, day, never, 160},
	} {
		if asks := asksInVain(c.agents, c.span, c.change); asks == 0 || asks > c.most {
			t.Errorf("%+v: asked %d times", c, asks)
		}
	}
}

func TestLinksThroughTheAPIServerMoveLast(t *testing.T) {
	via, direct := &entry{way: Way{Via: statusapi.ViaAPIServer}}, &entry{way: Way{Via: statusapi.ViaLinkPort}}
	b := &balancer{batch: 2}
	if chosen := b.choose(time.Now(), []*entry{via, direct}, 1); len(chosen) != 1 || chosen[0] != direct {
		t.Errorf("chose %v", chosen)
	}
}
