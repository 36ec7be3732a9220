package linkclient

import (
	"slices"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/transport"
)

// attempts runs a schedule through an outage that lasts for span, after an hour's good
// link, and returns when it made its attempts.
func attempts(s situation, span time.Duration, linked bool) []time.Duration {
	start := time.Unix(1e9, 0)
	sch := schedule{maxRetry: 20 * time.Second}
	sch.attempted(start.Add(-time.Hour), s, true)
	var times []time.Duration
	for now := start; now.Sub(start) < span; {
		if wait := sch.wait(now, s); wait > 0 {
			now = now.Add(wait)
			continue
		}
		times = append(times, now.Sub(start))
		sch.attempted(now, s, linked)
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

func TestAnHourOfWaitingStreamsCostsLittleAndEndsSoon(t *testing.T) {
	times := attempts(situation{need: needLink, urgent: true}, time.Hour, false)
	if len(times) > 2200 || longestGap(times) > 3*time.Second {
		t.Errorf("%d attempts in an hour, at most %s apart", len(times), longestGap(times))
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

func TestProbesOfTheLinkPortThinOut(t *testing.T) {
	start := time.Unix(1e9, 0)
	sch, s := schedule{maxRetry: AgentMaxRetry}, situation{need: needLinkPort, viaAPIServer: true}
	sch.switchedToAPIServer(start)
	var times []time.Duration
	for now := start; now.Sub(start) < 2*time.Hour; sch.attempted(now, s, false) {
		now = now.Add(sch.wait(now, s))
		times = append(times, now.Sub(start))
	}
	secondHour := slices.DeleteFunc(slices.Clone(times), func(at time.Duration) bool { return at < time.Hour || at >= 2*time.Hour })
	if times[0] > 4*time.Second || longestGap(times) > 5*time.Minute || len(secondHour) > 24 {
		t.Errorf("probed at %v", times)
	}
}

func TestALongOutageSparesTheAPIServer(t *testing.T) {
	for _, c := range []struct {
		situation
		tries int
		gap   time.Duration
	}{
		{situation{need: needLink}, 140, 50 * time.Second},
		{situation{need: needLink, urgent: true, viaAPIServer: true}, 480, 13 * time.Second},
	} {
		start, sch := time.Unix(1e9, 0), schedule{maxRetry: AgentMaxRetry}
		var times []time.Duration
		for now := start; now.Sub(start) < time.Hour; sch.attempted(now, c.situation, false) {
			if now = now.Add(sch.wait(now, c.situation)); sch.mayUseAPIServer(now) {
				times = append(times, now.Sub(start))
				sch.apiServerFailed(now, c.situation)
			}
		}
		if len(times) > c.tries || longestGap(times) > c.gap {
			t.Errorf("%+v: %d tries in an hour, at most %s apart", c.situation, len(times), longestGap(times))
		}
	}
}

func TestAnAPIServersRestartIsSpreadWider(t *testing.T) {
	var bySecond [8]int
	for range 2000 {
		bySecond[attempts(situation{need: needLink, spread: time.Second, viaAPIServer: true}, 8*time.Second, false)[0]/time.Second]++
	}
	if slices.Min(bySecond[:]) < 125 {
		t.Errorf("redials in each second: %v", bySecond)
	}
}

func TestOrder(t *testing.T) {
	a, b, c, apiServer := transport.Address{Host: "a"}, transport.Address{Host: "b"}, transport.Address{Host: "c"}, transport.Address{APIServer: true}
	firsts := map[transport.Address]bool{}
	for range 200 {
		order := newDialOrder(nil, []transport.Address{apiServer, a, b, c})
		firsts[order.addresses[0]] = true
		if order.prefer(b); order.addresses[0] != b || order.addresses[3] != apiServer {
			t.Fatalf("to resume at b, tried %v", order.addresses)
		}
		if order.avoid(b); order.addresses[2] != b || order.addresses[3] != apiServer {
			t.Fatalf("to leave b, tried %v", order.addresses)
		}
	}
	if len(firsts) != 3 {
		t.Errorf("new agents went first to %v", firsts)
	}
}

func TestGreeting(t *testing.T) {
	greeting := protocol.Greeting{Replica: "order", Info: "i", Spread: 1500 * time.Millisecond, Draining: true}
	if got := protocol.ParseGreeting(greeting.Meta()); got != greeting {
		t.Errorf("got %+v, want %+v", got, greeting)
	}
	if got := protocol.ParseGreeting(link.Meta{"spread": "99999999999999", "later": "x"}); got != (protocol.Greeting{Spread: protocol.MaxSpread}) {
		t.Errorf("got %+v", got)
	}
}

func TestAFarServerIsSoonGivenTimeToAnswer(t *testing.T) {
	now := time.Now()
	sch := schedule{maxRetry: AgentMaxRetry}
	sch.wait(now, situation{need: needLink, urgent: true})
	if first, later := sch.connectTimeout(now), sch.connectTimeout(now.Add(5*time.Second)); first > 250*time.Millisecond || later < 700*time.Millisecond {
		t.Errorf("a SYN gets %s at first, and %s after 5 s", first, later)
	}
}

func TestASilentServerIsLeftWithoutWaitingForTheSpread(t *testing.T) {
	if first := attempts(situation{need: needLink, doubted: true, spread: 10 * time.Second}, time.Minute, false)[0]; first != 0 {
		t.Errorf("first attempt after %s", first)
	}
}
