package link

import (
	"math"
	"time"
)

const (
	minFlight     = 8 << 10
	initialFlight = 32 << 10
	maxFlight     = 16 << 20

	minQuantum = 1400
	// maxQuantum leaves room for a header in a batch of 128 KiB.
	maxQuantum  = maxPayload - 64
	quantumTime = 2 * time.Millisecond

	minQueueTarget = 5 * time.Millisecond
	baseLifetime   = 10 * time.Second
	// lossMemory is how long a retransmission marks the path as lossy.
	lossMemory = 3 * time.Second
	// boostGain is the room given above the measured need while looking for the
	// path's rate, and on a lossy path, where each loss holds up acknowledgements
	// for a round trip or two although the path could carry on.
	boostGain = 2.5

	never = time.Duration(math.MaxInt64)
)

// pacer limits the bulk bytes in flight to what fills the path plus a short
// queue. Whatever is sent beyond that waits in a kernel, proxy or modem, where
// a keystroke cannot overtake it. TCP still does congestion control below.
//
// It works in rounds of one round trip. If even the quickest acknowledgement of
// two rounds was late, a queue is standing and the limit falls towards
// rate x (base + target). If the limit held data back while the queue ran
// empty, it rises.
type pacer struct {
	limit    int
	smoothed time.Duration // round trip, queues included
	base     time.Duration // round trip with empty queues
	baseAt   time.Duration

	this, last round
	roundEnd   int64 // the round ends when this offset is passed
	searching  bool  // the rate is unknown: follow each sample upwards
	hungry     int   // consecutive rounds in which the limit left the path idle
	congested  int   // consecutive rounds with a long queue
	draining   int   // rounds left of sending less, to measure base again
	lossyUntil time.Duration
}

type round struct {
	quickest time.Duration
	rate     float64 // the best seen, in bytes a second
	peak     int     // most bytes in flight
	limited  bool    // data waited for the limit
}

func newPacer() pacer {
	return pacer{limit: initialFlight, searching: true, this: round{quickest: never}, last: round{quickest: never}}
}

func (p *pacer) target() time.Duration { return max(p.base/5, minQueueTarget) }

// need is the flight that sustains rate with the target queue.
func (p *pacer) need(rate float64) float64 {
	return rate*(p.base+p.target()).Seconds() + 2*minQuantum
}

func (p *pacer) setLimit(bytes float64) { p.limit = int(max(minFlight, min(bytes, maxFlight))) }

// allows reports whether more bulk data may join that many bytes in flight.
func (p *pacer) allows(inFlight int) bool {
	limit := p.limit
	if p.draining > 0 {
		limit = limit / 8 * 5
	}
	p.this.limited = p.this.limited || inFlight >= limit
	return inFlight < limit
}

// quantum is how much bulk data to send at once: what a keystroke may wait behind.
func (p *pacer) quantum() int {
	span := 4 * quantumTime
	if p.smoothed == 0 {
		span = 16 * quantumTime
	}
	return max(minQuantum, min(int(int64(p.limit)*int64(quantumTime)/int64(max(p.base+p.target(), span))), maxQuantum))
}

// sawLoss records that TCP had to retransmit.
func (p *pacer) sawLoss(now time.Duration) { p.lossyUntil = now + lossMemory }

// sample takes the acknowledgement of b after rtt, when the sequence has reached
// end. It reports whether a round ended.
func (p *pacer) sample(b *batch, rtt time.Duration, end int64, now time.Duration) bool {
	rtt = max(rtt, time.Microsecond)
	if p.smoothed == 0 {
		p.smoothed, p.base = rtt, rtt
	}
	p.smoothed += (rtt - p.smoothed) / 8
	if rtt <= p.base {
		p.base, p.baseAt = rtt, now
	}
	rate := float64(b.ahead) / rtt.Seconds()
	p.this.quickest = min(p.this.quickest, rtt)
	p.this.rate = max(p.this.rate, rate)
	p.this.peak = max(p.this.peak, b.ahead)
	if p.searching {
		p.setLimit(max(float64(p.limit), min(boostGain*p.need(rate), 4*float64(b.ahead))))
	}
	if b.end <= p.roundEnd {
		return false
	}
	p.endRound(now)
	p.last, p.this, p.roundEnd = p.this, round{quickest: never}, end
	return true
}

func (p *pacer) endRound(now time.Duration) {
	quickest := min(p.this.quickest, p.last.quickest)
	if p.draining > 0 {
		if p.draining--; p.draining == 0 {
			p.base, p.baseAt = quickest, now
		}
		return
	}
	need := p.need(max(p.this.rate, p.last.rate))
	if now < p.lossyUntil {
		need *= boostGain
	}
	limit, queue := float64(p.limit), quickest-p.base
	hungry, congested := 0, 0
	switch {
	case queue > p.target()/2:
		// A sender that uses little of its limit did not build the queue.
		if p.this.peak > p.limit/2 || p.this.peak > minFlight && queue > p.base+4*p.target() {
			p.searching = false
			p.setLimit((limit + need) / 2)
		}
		if queue > 3*p.target() && now >= p.lossyUntil {
			congested = p.congested + 1
		}
	case p.this.limited && p.this.quickest-p.base <= p.target()/2:
		hungry = p.hungry + 1
		p.searching = p.searching || hungry >= 4
		p.setLimit(max(need, limit*1.125))
	}
	p.hungry, p.congested = hungry, congested
	// A delay that sending less does not cure is a longer path or someone else's
	// queue. Yielding to it for good would starve the link.
	if congested >= 8 || now-p.baseAt > baseLifetime && now >= p.lossyUntil {
		p.draining, p.congested = 2, 0
	}
}
