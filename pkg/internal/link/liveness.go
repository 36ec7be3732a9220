package link

import (
	"cmp"
	"time"
)

const (
	// deadTimeout is how long an answer may be overdue before the connection is given up.
	deadTimeout = 8 * time.Second
	// The silence after which a session is Doubted adapts between these two.
	minDoubt = 1200 * time.Millisecond
	maxDoubt = 5 * time.Second
	// busyPeer is how long a peer has to answer once TCP has delivered a pulse. The path works
	// then, and a fleet that dialled a server for being slow would make it slower.
	busyPeer = 2 * time.Second
	// probeInterval spaces the pings sent while an open is unconfirmed, and the acknowledgements
	// sent while one frame is slow to arrive.
	probeInterval = time.Second
	// maxSilence is how long an idle connection outlasts a peer that hangs.
	maxSilence   = 19500 * time.Millisecond
	maxHeartbeat = 10 * time.Minute
)

// liveness decides when one connection needs a probe and when it is dead. Only the peer's
// own bytes count: TCP's acknowledgements may come from a load balancer, or from the kernel
// of a hung process. Times are durations since the session began.
type liveness struct {
	dialer       bool
	endless      bool          // no silence ends the connection
	heartbeat    time.Duration // the dialer's
	pulses       bool          // the dialer probes with a single byte, as the acceptor answers those; see wire.pulse
	doubtTimeout time.Duration

	receivedAt   time.Duration // of any byte
	sentAt       time.Duration
	waitingSince time.Duration // since when an answer has been due, or never
	pulsedAt     time.Duration // of an unanswered pulse or its last check, or never
	doubtBy      time.Duration // unless zero, it takes the place of doubtTimeout until the next byte
	pinged       bool
}

// expectAnswer records that something was sent which the peer must answer.
func (l *liveness) expectAnswer(now time.Duration) { l.waitingSince = min(l.waitingSince, now) }

// received records bytes from the peer. waiting says whether more answers are due.
func (l *liveness) received(now time.Duration, waiting bool) {
	// A path that was slow to answer, such as a radio that had to wake, will be so again.
	if late := l.silence(now); late >= l.doubtTimeout {
		l.doubtTimeout = min(late*5/4, maxDoubt)
	} else if l.pulsedAt != never && late < l.doubtTimeout/2 {
		l.doubtTimeout = max(minDoubt, l.doubtTimeout-l.doubtTimeout/32)
	}
	l.receivedAt, l.waitingSince, l.pulsedAt, l.pinged = now, never, never, false
	if l.doubtBy = 0; waiting {
		l.waitingSince = now
	}
}

// silence is how long an answer has been overdue.
func (l *liveness) silence(now time.Duration) time.Duration { return max(0, now-l.waitingSince) }

func after(t, d time.Duration) time.Duration {
	if t == never {
		return never
	}
	return t + d
}

func (l *liveness) doubtAt(rtt time.Duration) time.Duration {
	return cmp.Or(l.doubtBy, after(l.waitingSince, l.doubtAfter(rtt)))
}

func (l *liveness) doubtAfter(rtt time.Duration) time.Duration {
	return min(max(l.doubtTimeout, 3*rtt), maxDoubt)
}

func (l *liveness) deadAt() time.Duration {
	if l.endless {
		return never
	}
	idle := min(l.heartbeat+deadTimeout, max(maxSilence, l.heartbeat+maxDoubt))
	return min(after(l.waitingSince, deadTimeout), l.receivedAt+idle)
}

// checkAt is when to ask the kernel about an unanswered pulse.
func (l *liveness) checkAt(rtt time.Duration) time.Duration {
	return after(l.pulsedAt, l.doubtAfter(rtt)/2)
}

// delivered records that TCP has delivered an unanswered pulse, and returns the frame
// to send: something on the way may pass on only whole TLS records.
func (l *liveness) delivered(now, rtt time.Duration) kind {
	l.doubtBy = now + max(busyPeer, 2*rtt)
	return l.ping(now)
}

// probeAt is when to send the next pulse or ping.
func (l *liveness) probeAt(unconfirmed bool) time.Duration {
	switch {
	case l.pinged || l.pulsedAt != never:
		return never
	case unconfirmed && l.waitingSince == never:
		return l.receivedAt + probeInterval
	case l.dialer:
		return l.sentAt + l.heartbeat
	}
	return never
}

// pulse records a pulse.
func (l *liveness) pulse(now time.Duration) {
	l.expectAnswer(now)
	l.sentAt, l.pulsedAt = now, now
}

// ping records a ping, and returns the frame to send.
func (l *liveness) ping(now time.Duration) kind {
	l.expectAnswer(now)
	l.sentAt, l.pulsedAt, l.pinged = now, never, true
	return kindPing
}
