package link

import (
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
)

func TestTCPIsHeldBackOnlyWhileACopyQueuesOnALossyPath(t *testing.T) {
	const ms, rate = time.Millisecond, 1_250_000
	for name, tc := range map[string]struct {
		interval, queue      time.Duration
		lost                 uint32
		proxy                bool
		wantLossy, wantLimit bool
	}{
		"losses":                 {interval: 80 * ms, lost: 1, wantLossy: true},
		"losses and a queue":     {interval: 80 * ms, queue: 25 * ms, lost: 1, wantLossy: true, wantLimit: true},
		"a queue":                {interval: 80 * ms, queue: 25 * ms},
		"a queue that overflows": {interval: 80 * ms, queue: 70 * ms, lost: 1},
		"losses before a proxy":  {interval: 80 * ms, queue: 25 * ms, lost: 1, proxy: true},
		"scrapes with jitter":    {interval: 30 * time.Second, queue: 25 * ms, lost: 1, wantLossy: true},
	} {
		var w lossWatch
		tcp, now := socket.TCPInfo{PacketSize: 1000, RTT: 80 * ms, MinRTT: 80 * ms}, time.Duration(0)
		if tc.proxy {
			tcp.MinRTT = ms
		}
		for range 4 {
			now, tcp.Delivered = now+tc.interval, tcp.Delivered+100
			w.sample(tcp, now, 80*ms, 13*ms)
			tcp.RTT, tcp.Retransmits = 80*ms+tc.queue, tcp.Retransmits+tc.lost
		}
		limit := w.rateLimit(now)
		if w.lossy(now) != tc.wantLossy || (limit > 0) != tc.wantLimit || limit > 0 && (limit < rate*3/4 || limit >= rate) {
			t.Errorf("%s: lossy is %t, and the limit %d", name, w.lossy(now), limit)
		}
		if limit := w.rateLimit(now + time.Second); limit > 0 {
			t.Errorf("%s: a limit of %d outlasts the copy", name, limit)
		}
	}
}

func TestBBRIsLeftOnACleanPathThatHasBecomeLonger(t *testing.T) {
	const ms = time.Millisecond
	for tcp, wantBBR := range map[socket.TCPInfo]bool{
		{MinRTT: 20 * ms, RTT: 30 * ms}:                 true,
		{MinRTT: ms / 100, RTT: ms}:                     true,
		{MinRTT: 20 * ms, RTT: 60 * ms}:                 false,
		{MinRTT: 20 * ms, RTT: 60 * ms, Retransmits: 1}: true,
	} {
		p := newPacer()
		p.loss.sample(tcp, time.Second, tcp.MinRTT, minQueueTarget)
		if got := p.tcpSettings(time.Second).slowStart == 0; got != wantBBR {
			t.Errorf("%+v: BBR is %t", tcp, got)
		}
	}
}
