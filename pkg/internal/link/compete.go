package link

import "time"

const (
	// A first turn of competing lasts trialRounds, which is enough to take a share. Later ones last competeTime.
	trialRounds = 8
	competeTime = 10 * time.Second
	// lostShare is the part of its rate below which a link has given way to other traffic.
	lostShare = 0.75
	// Like cubic, a window keeps afterLoss of its size, and has the rest back within seconds.
	afterLoss       = 0.7
	growthPerSecond = 0.04
	growthPerRound  = minQuantum / 2
	// maxOwnQueue is the delay that a link may add to that of the others, as a part of it. It aims below
	// an equal share, since the others back off when it takes that.
	maxOwnQueue = 0.65
)

// competition is how the link shares a path with other traffic. A transfer that backs off only
// for losses, as most do, keeps the path's queue full. Beside it the pacer would give way until
// nothing was left, and BBR would take nearly all of a short queue and little of a long one. So
// the link then competes on the same terms, with a window that only losses reduce.
//
// A delay that remains when our queue has drained is such traffic, or else a longer path. To
// tell which, the link competes for a short turn, and then tests what giving way does. Alone on a path,
// that only shortens its queue. If it costs rate too, someone else has taken that, and a longer turn follows.
type competition struct {
	on, testing bool
	rounds      int           // since the turn or the test began
	until       time.Duration // the end of the turn, or of the time after it in which lost rate starts another
	rate        float64       // what the turn brought

	window    float64
	slowStart bool
	updatedAt time.Duration
	cutRound  int // a loss shows in up to three rounds, and counts once
	restarts  int // how often TCP's own window had to be let grow to this one
}

// suspect starts a first turn from a window of that size, or a longer one if a test is not yet over.
func (c *competition) suspect(window int, now time.Duration) {
	if now < c.until {
		c.start(now, competeTime)
		return
	}
	c.window, c.rate = float64(window), 0
	c.start(now, 0)
}

func (c *competition) start(now, length time.Duration) {
	c.on, c.testing, c.rounds, c.cutRound, c.until, c.updatedAt = true, false, 0, -2, now+length, now
	c.slowStart = true
	c.restarts++
}

func (c *competition) active() bool { return c.on || c.testing }

// outcome is what a round showed.
type outcome struct {
	rate   float64
	base   time.Duration // the round trip without our queue
	minRTT time.Duration // and without any
	queue  time.Duration
	target time.Duration // for the queue
	peak   int           // bytes in flight
	lostAt time.Duration // when TCP last retransmitted
}

// round takes a round that has ended. It reports whether that ended a turn.
func (c *competition) round(o outcome, now time.Duration) (ended bool) {
	c.rounds++
	switch {
	case c.on:
		c.rate += (o.rate - c.rate) / 2
		c.adjustWindow(o, now)
		if ended = c.rounds >= trialRounds && now >= c.until; ended {
			c.on, c.testing, c.rounds, c.until = false, true, 0, now+competeTime
		}
	case c.rounds <= 2: // The first rounds after a drain are slow in any case.
	case now < c.until && o.peak >= minInFlight && o.queue > o.target/2 && o.rate < lostShare*c.rate:
		c.start(now, competeTime)
		if o.base <= o.minRTT+o.target { // The others do not even fill the path, so ours is the larger share.
			c.window, c.slowStart = c.window*0.8, false
		}
	case now >= c.until || o.queue <= longQueue*o.target:
		c.testing = false
	}
	return ended
}

func (c *competition) adjustWindow(o outcome, now time.Duration) {
	switch {
	case c.rounds == c.cutRound+1:
	case c.rounds == c.cutRound+2:
		c.restarts++
	case o.lostAt > c.updatedAt && c.cutRound < 0 && o.base > 2*o.minRTT:
		// If both backed off now, a latecomer would need minutes to get its share.
		c.cutRound = c.rounds
	case o.lostAt > c.updatedAt:
		if c.slowStart && o.base <= 2*o.minRTT { // It has grown on since the queue was full.
			c.window *= afterLoss
		}
		c.window, c.cutRound, c.slowStart = max(minInFlight, c.window*afterLoss), c.rounds, false
	case o.queue > o.base: // It has overshot, or the path has become slower.
		c.window, c.slowStart = min(c.window, o.rate*2*o.base.Seconds()), false
	case float64(o.peak) < c.window/2 || float64(o.queue) > maxOwnQueue*float64(o.base):
	case c.slowStart:
		c.window = max(c.window, min(2*c.window, 3*o.rate*(o.base+o.queue).Seconds()))
	default:
		c.window += growthPerRound + c.window*growthPerSecond*min(now-c.updatedAt, time.Second).Seconds()
	}
	c.updatedAt = now
}
