package link

import "time"

const (
	// The limit on bytes in flight starts at initialInFlight. It never falls below
	// minInFlight, so that acknowledgements keep bringing measurements, and never
	// passes maxInFlight, which bounds what is kept for replay.
	minInFlight     = 8 << 10
	initialInFlight = 32 << 10
	maxInFlight     = 16 << 20

	// A quantum is the bulk data in one write, which a keystroke may have to wait
	// for. It is what the path carries in about quantumTime. minQuantum fills one
	// packet, and maxQuantum leaves room for a header in a batch of 128 KiB.
	quantumTime = 2 * time.Millisecond
	minQuantum  = 1400
	maxQuantum  = maxPayload - 64

	// minQueueTarget is the queueing delay to aim for on a short path.
	minQueueTarget = 5 * time.Millisecond
	// baseLifetime is the least time between two routine measurements of the base delays.
	baseLifetime = 10 * time.Second

	// A gain multiplies what the measured rate needs in flight. startupGain finds the
	// path's rate on a new connection, and probeGain after the path has become faster.
	startupGain = 2.5
	probeGain   = 1.5
	// lossGain keeps a lossy path busy while each loss holds up acknowledgements
	// for a round trip or two.
	lossGain = 3
	// minGrowth is the least factor by which a round that left the path idle raises the limit.
	minGrowth = 1.125
	// underusedRounds such rounds in a row mean that the path has become faster.
	underusedRounds = 4
	// congestedRounds rounds in a row with longQueue times the queue target mean that the queue is not ours.
	congestedRounds = 8
	longQueue       = 2
)

// pacer limits the bulk bytes in flight to what fills the path plus a short
// queue. Whatever is sent beyond that waits in a kernel, proxy or modem, where
// a keystroke cannot overtake it. TCP still does congestion control below.
//
// The algorithm is a delay-based congestion window, driven by the link's own
// acknowledgements; no timer spaces the writes. It is no standard algorithm, but
// resembles two:
//
//   - Like LEDBAT (RFC 6817), it finds its queue from changes in the one-way
//     delay, so that a queue in the other direction does not slow it. Unlike
//     LEDBAT, it does not go on yielding to other traffic: see competition.
//   - Like BBR (draft-ietf-ccwg-bbr), it sizes the window as the best recent rate
//     times the least round trip, starts with a high gain, and now and then
//     drains its queue to measure that round trip again.
//
// It decides once a round, which lasts one round trip. If even the quickest batch
// of two rounds was late, a queue is standing, and the limit falls towards
// rate x (base round trip + queue target). If the limit held data back while the
// queue was empty, it rises.
type pacer struct {
	limit       int           // on bulk bytes in flight
	smoothedRTT time.Duration // queues included
	base        delays        // of the path with empty queues
	minRTT      time.Duration // the least round trip ever; base can include the peer's queue
	baseAt      time.Duration

	current, previous round
	roundEnd          int64   // the round ends when this offset is passed
	gain              float64 // not zero while the rate is unknown; each sample may then raise the limit
	underused         int     // consecutive rounds in which the limit left the path idle
	congested         int     // consecutive rounds with a long queue
	drainTo           int     // if not zero, bulk data waits until less than this is in flight
	probingBase       bool    // this round sets base
	gaveWay, competed bool    // what led to that, if either did
	lossy             bool

	loss        lossWatch
	competition competition
}

type delays struct {
	roundTrip time.Duration
	oneWay    time.Duration // to the peer, plus the unknown offset between the two clocks
}

func minDelays(a, b delays) delays {
	return delays{min(a.roundTrip, b.roundTrip), min(a.oneWay, b.oneWay)}
}

type round struct {
	least    delays
	total    delays // of all samples; oneWay counts only what is above base
	samples  int
	rate     float64 // the best seen, in bytes a second
	rateSum  float64 // of all samples
	peak     int     // most bytes in flight
	limited  bool    // data waited for the limit
	received int     // bytes of the peer's frames, other than acknowledgements
}

func newRound() round { return round{least: delays{never, never}} }

func newPacer() pacer {
	return pacer{limit: initialInFlight, gain: startupGain, current: newRound(), previous: newRound()}
}

// queueTarget is the queueing delay to aim for: enough to keep the path busy.
func (p *pacer) queueTarget() time.Duration { return max(p.minRTT/6, minQueueTarget) }

// need returns the bytes in flight that sustain rate with the target queue, plus two packets.
func (p *pacer) need(rate float64, roundTrip time.Duration) float64 {
	return rate*(roundTrip+p.queueTarget()).Seconds() + 2*minQuantum
}

func (p *pacer) setLimit(bytes float64) { p.limit = int(max(minInFlight, min(bytes, maxInFlight))) }

// allows reports whether more bulk data may join that many bytes in flight.
func (p *pacer) allows(inFlight int) bool {
	if inFlight < p.drainTo {
		p.drainTo = 0
	}
	p.current.limited = p.current.limited || inFlight >= p.limit
	return inFlight < p.limit && p.drainTo == 0
}

// quantum is how much bulk data to send at once.
func (p *pacer) quantum() int {
	parts := max(4, int((p.base.roundTrip+p.queueTarget())/quantumTime))
	switch {
	case p.smoothedRTT == 0: // Nothing is measured yet.
		parts = 16
	case p.lossy: // Retransmissions delay a keystroke far more, so save on headers instead.
		parts = min(parts, 20)
	}
	return max(minQuantum, min(p.limit/parts, maxQuantum))
}

// tcpSettings is what the pacer asks of TCP.
type tcpSettings struct {
	maxRate   int // in bytes a second, or zero for none
	slowStart int // if not zero, TCP is to grow its window to the limit; it changes each time
}

func (p *pacer) tcpSettings(now time.Duration) tcpSettings {
	if p.competition.active() || p.loss.misleadsBBR() {
		return tcpSettings{slowStart: 1 + p.competition.restarts}
	}
	return tcpSettings{maxRate: p.loss.rateLimit(now)}
}

// recordReceived records that n bytes came from the peer.
func (p *pacer) recordReceived(n int) { p.current.received += n }

// sample takes the delays of the acknowledged batch b. end is the offset after all that has
// been sent so far.
func (p *pacer) sample(b *batch, took delays, end int64, now time.Duration) {
	took.roundTrip = max(took.roundTrip, time.Microsecond)
	if p.smoothedRTT == 0 {
		p.smoothedRTT, p.minRTT, p.base, p.baseAt = took.roundTrip, took.roundTrip, took, now
	}
	p.smoothedRTT += (took.roundTrip - p.smoothedRTT) / 8
	rate := float64(b.inFlight) / took.roundTrip.Seconds()
	p.current.least = minDelays(p.current.least, took)
	p.minRTT = min(p.minRTT, took.roundTrip)
	p.current.samples++
	p.current.total.roundTrip += took.roundTrip
	p.current.total.oneWay += max(0, min(took.oneWay-p.base.oneWay, took.roundTrip))
	p.current.rate = max(p.current.rate, rate)
	p.current.rateSum += rate
	p.current.peak = max(p.current.peak, b.inFlight)
	if p.gain > 0 {
		p.setLimit(max(float64(p.limit), min(p.gain*p.need(rate, p.base.roundTrip), 4*float64(b.inFlight))))
	}
	if int(end-b.end) < p.drainTo {
		p.drainTo = 0
	}
	if p.drainTo > 0 {
		p.roundEnd = end // Only what is sent afterwards finds the queue empty.
	}
	if b.end <= p.roundEnd {
		return
	}
	least := minDelays(p.current.least, p.previous.least)
	p.lossy = p.loss.lossy(now) && !p.competition.active()
	if p.probingBase {
		p.setBase(least, now)
	} else {
		p.endRound(least, now)
	}
	p.previous, p.current, p.roundEnd = p.current, newRound(), end
}

// endRound sets the limit, and decides whether to measure the base anew. For that the pacer drains its queue:
//
//   - now and then, because the two clocks drift apart;
//   - after the path got shorter, because our queue hides by how much;
//   - when sending less does not cure a delay. The cause is then a longer path or
//     someone else's queue, and yielding to it would starve the link;
//   - after a turn of competing.
func (p *pacer) endRound(least delays, now time.Duration) {
	drain := p.competition.round(outcome{
		rate: p.current.rateSum / float64(p.current.samples), base: p.base.roundTrip, queue: p.current.least.oneWay - p.base.oneWay,
		target: p.queueTarget(), minRTT: p.minRTT, peak: p.current.peak, lostAt: p.loss.lostAt,
	}, now)
	if p.competition.on {
		p.gain, p.congested = 0, 0
		p.setLimit(p.competition.window)
		return
	}
	p.adjustLimit(least, now)

	shorter := least.oneWay < p.base.oneWay-p.queueTarget()
	p.base = minDelays(p.base, least)
	congested := !drain && max(p.congested, p.loss.congested) >= congestedRounds
	if drain || shorter || congested || now-p.baseAt > p.lifetime() {
		p.drainTo, p.probingBase, p.congested = max(p.current.peak/8, 2*minQuantum), true, 0
		p.gaveWay, p.competed = congested && p.current.peak >= minInFlight, drain
	}
}

// adjustLimit sets the limit from the least delays of the last two rounds.
func (p *pacer) adjustLimit(least delays, now time.Duration) {
	queue := max(0, least.oneWay-p.base.oneWay)
	returning := max(0, least.roundTrip-p.base.roundTrip-queue)
	need := p.need(max(p.current.rate, p.previous.rate), p.base.roundTrip)
	if p.lossy {
		// Acknowledgements that were held up together overstate the rate.
		need = max(need, lossGain*p.need(min(p.current.rate, p.previous.rate), p.base.roundTrip))
	}
	limit, underused, congested := float64(p.limit), 0, 0
	if queue > longQueue*p.queueTarget() && !p.lossy {
		congested = p.congested + 1
	}
	switch {
	case p.current.limited && returning > p.queueTarget()/2 && !p.lossy:
		// Acknowledgements queue behind the peer's data and arrive in bursts. Our queue runs empty
		// between bursts, however long it is on average. So steer by the average delay, and leave
		// room for the bursts.
		roundTrip, queue := p.current.total.roundTrip/time.Duration(p.current.samples), p.current.total.oneWay/time.Duration(p.current.samples)
		p.gain = 0
		need = p.need(limit/roundTrip.Seconds(), max(roundTrip-queue, p.base.roundTrip)+2*p.queueTarget())
		p.setLimit((limit + min(need, 2*limit)) / 2)
	case queue > p.queueTarget()/2:
		// A sender that uses little of its limit did not build the queue.
		if p.current.peak > p.limit/2 || p.current.peak > minInFlight && queue > p.base.roundTrip+4*p.queueTarget() {
			p.gain = 0
			p.setLimit(max((limit+3*need)/4, limit/2))
		}
	case !p.lossy && p.loss.lostAt > 0 && now-p.loss.lostAt < 3*p.smoothedRTT:
		p.gain = 0 // The queue overflowed, and is empty only because that held up the acknowledgements.
	case p.current.limited && p.current.least.oneWay-p.base.oneWay <= p.queueTarget()/2:
		if underused = p.underused + 1; underused >= underusedRounds {
			p.gain = max(p.gain, probeGain)
		}
		p.setLimit(max(min(need, 2*limit), limit*minGrowth))
	}
	p.underused, p.congested = underused, congested
}

// lifetime is how long the base delays hold.
func (p *pacer) lifetime() time.Duration {
	usual := max(baseLifetime, 100*p.base.roundTrip)
	switch {
	case p.base.roundTrip > p.minRTT+longQueue*p.queueTarget(), !p.lossy && p.loss.lostAt > p.baseAt:
		return max(baseLifetime, usual/5) // They may include someone else's queue.
	case p.lossy: // lossGain leaves room for a small error.
		return 6 * usual
	}
	return usual
}

// setBase takes the least delays of the round after a drain.
func (p *pacer) setBase(least delays, now time.Duration) {
	// The peer's queue does not drain with ours. If we took it for part of the path, our limit
	// would rise, and our longer queue would delay the acknowledgements that the peer needs.
	longer := least.oneWay > p.base.oneWay+p.queueTarget()
	if !longer && p.current.received+p.previous.received > minInFlight {
		least.roundTrip = min(least.roundTrip, p.base.roundTrip)
	}
	if p.gaveWay || p.competed {
		p.loss.rebase()
	} else if p.lossy { // A retransmission may have held up the whole round.
		least = minDelays(least, delays{p.base.roundTrip + p.queueTarget(), p.base.oneWay + p.queueTarget()})
	}
	if longer && p.gaveWay {
		p.competition.suspect(2*p.limit, now)
	}
	p.base, p.baseAt, p.probingBase = least, now, false
	p.loss.fullAt = now // A whole window was just sent at once.
}
