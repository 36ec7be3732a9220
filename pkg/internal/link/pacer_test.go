package link

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/test/testkit"
)

// These tests run on synctest's clock, so their rates and delays do not depend
// on the machine.

const megabit = 1_000_000 / 8

func inBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// flood writes to w until that fails, and counts what arrives at r.
func flood(w io.Writer, r io.Reader) *atomic.Int64 {
	var arrived atomic.Int64
	go func() {
		for block, err := make([]byte, 128<<10), error(nil); err == nil; {
			_, err = w.Write(block)
		}
	}()
	go func() {
		for block := make([]byte, 128<<10); ; {
			n, err := r.Read(block)
			if err != nil {
				return
			}
			arrived.Add(int64(n))
		}
	}()
	return &arrived
}

// measure types on a new stream for a while. It returns the median time of an
// echo, and the bytes a second that were added to arrived.
func measure(t *testing.T, p *pair, arrived *atomic.Int64, span time.Duration) (echo time.Duration, rate float64) {
	near, far := p.open(t)
	defer near.Close()
	go func() { io.Copy(far, far); far.Close() }()
	var echoes []time.Duration
	start, before := time.Now(), arrived.Load()
	for key := make([]byte, 32); time.Since(start) < span; time.Sleep(17 * time.Millisecond) {
		sent := time.Now()
		testkit.Must(near.Write(key))
		testkit.Must(io.ReadFull(near, key))
		echoes = append(echoes, time.Since(sent))
	}
	slices.Sort(echoes)
	return echoes[len(echoes)/2], float64(arrived.Load()-before) / time.Since(start).Seconds()
}

func TestBulkFillsThePathAndLeavesItResponsive(t *testing.T) {
	for _, tc := range []struct {
		name       string
		rate       int
		rtt        time.Duration
		streams    int
		warm, span time.Duration
		worstEcho  time.Duration
	}{
		{"128 kbit", megabit / 8, 300 * time.Millisecond, 1, 10 * time.Second, 60 * time.Second, 750 * time.Millisecond},
		{"1 Mbit", megabit, 200 * time.Millisecond, 1, 3 * time.Second, 40 * time.Second, 290 * time.Millisecond},
		{"10 Mbit", 10 * megabit, 50 * time.Millisecond, 1, 500 * time.Millisecond, 12 * time.Second, 66 * time.Millisecond},
		{"10 Mbit at first", 10 * megabit, 50 * time.Millisecond, 1, 300 * time.Millisecond, time.Second, 68 * time.Millisecond},
		{"10 Mbit and 16 streams", 10 * megabit, 50 * time.Millisecond, 16, time.Second, 3 * time.Second, 66 * time.Millisecond},
		{"500 Mbit", 500 * megabit, 50 * time.Millisecond, 1, 400 * time.Millisecond, time.Second, 70 * time.Millisecond},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newPair(t).over(t, &path{rate: tc.rate, rtt: tc.rtt})
				var arrived *atomic.Int64
				for range tc.streams {
					near, far := p.open(t)
					arrived = flood(near, far)
				}
				time.Sleep(tc.warm)
				echo, rate := measure(t, p, arrived, tc.span)
				share := rate * float64(tc.streams) / float64(tc.rate)
				t.Logf("echo %v, %.3f of a fair share", echo, share)
				if echo > tc.worstEcho || share < 0.95 || share > 1.04 {
					t.Errorf("want an echo within %v, and a fair share of the whole rate", tc.worstEcho)
				}
			})
		})
	}
}

func TestPacerFollowsAChangingPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		route := &path{rate: 10 * megabit, rtt: 50 * time.Millisecond}
		p := newPair(t).over(t, route)
		arrived := flood(p.open(t))
		for _, step := range []struct {
			rate int
			rtt  time.Duration
		}{
			{10 * megabit, 50 * time.Millisecond},
			{2 * megabit, 50 * time.Millisecond},
			{30 * megabit, 50 * time.Millisecond},
			{10 * megabit, 200 * time.Millisecond},
			{10 * megabit, 30 * time.Millisecond},
		} {
			route.change(func() { route.rate, route.rtt = step.rate, step.rtt })
			time.Sleep(max(5*time.Second, 40*step.rtt)) // A longer path is first taken for other traffic.
			echo, rate := measure(t, p, arrived, 2*time.Second)
			share := rate / float64(step.rate)
			t.Logf("at %d Mbit/s and %v: echo %v, %.2f of the rate", step.rate/megabit, step.rtt, echo, share)
			if echo > step.rtt*7/5+20*time.Millisecond || share < 0.9 {
				t.Error("want a quick echo, and nearly the whole rate")
			}
		}
	})
}

func TestBulkInBothDirections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t).over(t, &path{rate: 10 * megabit, rtt: 50 * time.Millisecond})
		near, far := p.open(t)
		time.Sleep(time.Second) // So that each side has measured the empty path, as on any link in use.
		down, up := flood(near, far), flood(far, near)
		time.Sleep(2 * time.Second)
		for _, arrived := range []*atomic.Int64{down, up} {
			echo, rate := measure(t, p, arrived, 12*time.Second)
			t.Logf("echo %v, %.2f Mbit/s", echo, rate/megabit)
			if echo > 120*time.Millisecond || rate < 6*megabit {
				t.Error("want a usable echo, and most of the rate")
			}
			// Each side has measured the path again by now, under the other's load.
			for _, s := range []*Session{p.server, p.agent} {
				s.mu.Lock()
				if base := s.pacer.base.roundTrip; base > 55*time.Millisecond {
					t.Errorf("a side takes the empty path's round trip to be %v", base)
				}
				s.mu.Unlock()
			}
		}
	})
}

func TestOnlyALongerPathRaisesTheBaseBesideThePeersData(t *testing.T) {
	const ms = time.Millisecond
	for _, tc := range []struct {
		name     string
		lossy    bool
		measured delays
		want     time.Duration
	}{
		{"the peer's queue", false, delays{100 * ms, 30 * ms}, 60 * ms},
		{"the peer's queue under loss", true, delays{100 * ms, 30 * ms}, 60 * ms},
		{"a longer path", false, delays{180 * ms, 90 * ms}, 180 * ms},
		{"a longer path under loss, by one step", true, delays{180 * ms, 90 * ms}, 70 * ms},
	} {
		p := newPacer()
		p.base, p.minRTT, p.lossy, p.probingBase = delays{60 * ms, 30 * ms}, 60*ms, tc.lossy, true
		p.recordReceived(64 << 10)
		if p.setBase(tc.measured, baseLifetime); p.base.roundTrip != tc.want {
			t.Errorf("%s: the base round trip is %v, want %v", tc.name, p.base.roundTrip, tc.want)
		}
	}
}

func TestLossDoesNotStarveBulk(t *testing.T) {
	for _, proxied := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			p := newPair(t).over(t, &path{rate: 10 * megabit, rtt: 80 * time.Millisecond, loss: 0.01, proxied: proxied})
			arrived := flood(p.open(t))
			time.Sleep(2 * time.Second)
			echo, rate := measure(t, p, arrived, 8*time.Second)
			t.Logf("proxied %t: echo %v, %.1f Mbit/s", proxied, echo, rate/megabit)
			if echo > 500*time.Millisecond || rate < 7*megabit || !proxied && rate < 9*megabit {
				t.Error("want a usable echo, and most of the rate")
			}
		})
	}
}

func TestACopySharesAPathWithAPlainTransfer(t *testing.T) {
	var average float64
	for _, queue := range []time.Duration{80 * time.Millisecond, 500 * time.Millisecond} {
		for _, headStart := range []time.Duration{0, 5 * time.Second} {
			inBubble(t, fmt.Sprint("queue ", queue, " head start ", headStart), func(t *testing.T) {
				route := &path{rate: 10 * megabit, rtt: 80 * time.Millisecond, queue: queue}
				p := newPair(t).over(t, route)
				sender := p.server.conn.conn.(*pathEnd)
				var plain atomic.Int64
				stop := testkit.Go(t, func(ctx context.Context) { sender.runCubic(ctx, &plain) })
				time.Sleep(headStart)
				arrived := flood(p.open(t))
				time.Sleep(15 * time.Second)
				before := plain.Load()
				_, rate := measure(t, p, arrived, 40*time.Second)
				ours, theirs := rate/float64(route.rate), float64(plain.Load()-before)/40/float64(route.rate)
				t.Logf("the copy gets %.2f, and the transfer %.2f", ours, theirs)
				// A share depends on who meets each overflow, so only the average must be fair. Giving way leaves 0.04.
				if average += ours / 4; ours < 0.07 || theirs < 0.07 {
					t.Error("want a share for each")
				}

				stop()
				time.Sleep(3 * competeTime)
				echo, rate := measure(t, p, arrived, 5*time.Second)
				route.change(func() {
					if echo > route.rtt*13/10 || rate < 9*megabit || sender.congestion != socket.BBR {
						t.Errorf("alone again, an echo takes %v beside %.1f Mbit/s with %s", echo, rate/megabit, sender.congestion)
					}
				})
			})
		}
	}
	if average < 0.25 || average > 0.7 {
		t.Errorf("on average the copy gets %.2f of the path", average)
	}
}
