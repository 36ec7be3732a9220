package tether

import (
	"slices"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/uplink"
	"culvert.dev/culvert/pkg/link"
)

// attempts runs a plan through trouble that lasts for span, after an hour's good
// link, and returns when it made its attempts.
func attempts(s situation, span time.Duration, linked bool) []time.Duration {
	start := time.Unix(1e9, 0)
	p := plan{maxRetry: 20 * time.Second}
	p.attempted(start.Add(-time.Hour), s, true)
	var times []time.Duration
	for now := start; now.Sub(start) < span; {
		if wait := p.wait(now, s); wait > 0 {
			now = now.Add(wait)
			continue
		}
		times = append(times, now.Sub(start))
		p.attempted(now, s, linked)
	}
	return times
}

func longestGap(times []time.Duration) (longest time.Duration) {
	for i := 1; i < len(times); i++ {
		longest = max(longest, times[i]-times[i-1])
	}
	return longest
}

func TestALongOutageCostsFewAttemptsAndEndsSoon(t *testing.T) {
	times := attempts(situation{need: needLink}, time.Hour, false)
	if len(times) > 400 || longestGap(times) > 20*time.Second {
		t.Errorf("%d attempts in an hour, at most %s apart", len(times), longestGap(times))
	}
}

func TestWaitingStreamsMakeRetriesQuick(t *testing.T) {
	times := attempts(situation{need: needLink, urgent: true, spread: 10 * time.Second}, time.Minute, false)
	if times[0] != 0 || longestGap(times) > time.Second {
		t.Errorf("first attempt after %s, then up to %s apart", times[0], longestGap(times))
	}
}

func TestAFleetSpreadsItsFirstRedial(t *testing.T) {
	var bySecond [10]int
	for range 2000 {
		bySecond[attempts(situation{need: needLink, spread: 10 * time.Second}, 10*time.Second, false)[0]/time.Second]++
	}
	if slices.Min(bySecond[:]) < 100 {
		t.Errorf("redials in each second: %v", bySecond)
	}
}

// Two agents that hold one node's identity evict each other without end.
func TestALinkThatKeepsEndingIsRedialledEverMoreSlowly(t *testing.T) {
	if times := attempts(situation{need: needLink}, time.Hour, true); len(times) > 2000 {
		t.Errorf("%d handshakes in an hour", len(times))
	}
}

func TestOrder(t *testing.T) {
	var all []uplink.Address
	for _, text := range []string{"a", "b", "c"} {
		address, _ := ParseAddress(text)
		all = append(all, address)
	}
	firsts := map[uplink.Address]bool{}
	for range 200 {
		firsts[order(all, nil, needLink)[0]] = true
		if got := order(all, &hold{address: all[1]}, needLink); got[0] != all[1] {
			t.Fatalf("to resume at %s, tried %v", all[1], got)
		}
		if got := order(all, &hold{address: all[1]}, needMove); got[2] != all[1] {
			t.Fatalf("to leave %s, tried %v", all[1], got)
		}
	}
	if len(firsts) != 3 {
		t.Errorf("new agents went only to %v", firsts)
	}
}

func TestGreeting(t *testing.T) {
	greeting := Greeting{Replica: "r", Info: "i", Spread: 1500 * time.Millisecond, Draining: true}
	if got := ParseGreeting(greeting.Meta()); got != greeting {
		t.Errorf("got %+v, want %+v", got, greeting)
	}
	if got := ParseGreeting(link.Meta{"spread": "99999999999999", "later": "x"}); got != (Greeting{Spread: maxSpread}) {
		t.Errorf("got %+v", got)
	}
}
