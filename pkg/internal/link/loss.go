package link

import (
	"math"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
)

const (
	// A retransmission marks the path as lossy for lossMemory, or for lossRounds round trips if that is longer.
	lossMemory = 3 * time.Second
	lossRounds = 8
	// minTCPInterval spaces the system calls on a short path.
	minTCPInterval = 10 * time.Millisecond
)

// lossWatch is the pacer's view of a lossy path. There the link's acknowledgements wait behind
// each lost packet, so they say little of the queue, and the limit on bytes in flight must be
// loose. BBR alone would then let a queue build up. So lossWatch reads TCP's own measurements
// once a round trip, and holds TCP's rate just under the path's while a queue stands.
type lossWatch struct {
	last                       socket.TCPInfo
	lastAt                     time.Duration
	lastRate                   float64
	base                       time.Duration // TCP's round trip with empty queues
	fullAt, lostAt, lossyUntil time.Duration
	congested                  int     // consecutive samples with a queue
	maxRate                    float64 // in bytes a second, or zero for none
}

func (w *lossWatch) due(now, minRTT time.Duration) bool {
	return now-w.lastAt >= max(minRTT, minTCPInterval)
}

func (w *lossWatch) lossy(now time.Duration) bool { return now < w.lossyUntil }

// sample takes TCP's measurements. roundTrip and target are the link's least round trip and queue target.
func (w *lossWatch) sample(tcp socket.TCPInfo, now, roundTrip, target time.Duration) {
	if w.base == 0 || tcp.RTT < w.base {
		w.base = tcp.RTT
	}
	if tcp.RTT > tcp.MinRTT*3/2 && tcp.RTT > w.base+target {
		w.fullAt = now
	}
	// Losses on the short way to a proxy hold up nothing.
	if tcp.Retransmits != w.last.Retransmits && tcp.MinRTT > roundTrip/3 {
		// After a long queue, a loss is that queue's overflow and no fault of the line.
		if w.lostAt = now; w.fullAt == 0 || now-w.fullAt > 3*tcp.RTT {
			w.lossyUntil = now + max(lossMemory, lossRounds*roundTrip)
		}
	}
	rate := float64(tcp.Delivered-w.last.Delivered) * float64(tcp.PacketSize) / (now - w.lastAt).Seconds()
	best, queue, paused := max(rate, w.lastRate), tcp.RTT-w.base, w.paused(now)
	w.last, w.lastAt, w.lastRate = tcp, now, rate
	if !paused && w.lossy(now) && queue > target && best > 0 { // Linux counts deliveries from 4.18.
		w.congested++
		w.maxRate = max(best*max(0.75, 1-float64(queue)/float64(3*max(w.base, target))), minInFlight/tcp.RTT.Seconds())
		return
	}
	if w.congested, w.maxRate = 0, w.maxRate*1.1; paused || w.maxRate > best*11/8 {
		w.maxRate = 0
	}
}

// paused reports whether the sender has not been busy since the last sample, which then says nothing of the path's rate.
func (w *lossWatch) paused(now time.Duration) bool {
	return now-w.lastAt > 4*max(w.last.RTT, minTCPInterval)
}

// misleadsBBR reports whether the path has become much longer, with no losses so far. BBR sizes its window by TCP's least
// round trip, and would send next to nothing for ten seconds.
func (w *lossWatch) misleadsBBR() bool {
	return w.lossyUntil == 0 && w.base > 2*w.last.MinRTT+minQueueTarget
}

// rateLimit returns the most bytes a second that TCP should send, or zero.
func (w *lossWatch) rateLimit(now time.Duration) int {
	if w.paused(now) {
		return 0
	}
	return int(min(w.maxRate, math.MaxInt32))
}

// rebase takes the last round trip for the path's own. The pacer has just drained its queue.
func (w *lossWatch) rebase() { w.base, w.congested, w.maxRate = w.last.RTT, 0, 0 }
