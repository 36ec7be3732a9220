package linkclient

import (
	"math/rand/v2"
	"time"
)

// need is what the next attempt is for.
type need int

const (
	needNothing   need = iota
	needLink           // there is no working connection
	needHandshake      // a certificate was renewed or is about to expire, or a relay is stopping
	needMove           // the server is draining
	needOtherWay       // the way that the link goes is no longer allowed
	needLinkPort       // the link works, but goes through the apiserver
)

const (
	minRetry = 100 * time.Millisecond
	// urgentRetry is the longest wait while streams wait for resumption. As they may
	// wait for an hour, lateUrgentRetry takes over once the outage outlasts shortOutage.
	urgentRetry     = time.Second
	lateUrgentRetry = 3 * time.Second
	// maxSleep bounds the harm of a clock that jumps while the client sleeps.
	maxSleep = 10 * time.Minute
	// stableAfter is how long a link must last for its loss to be a new outage.
	// Without it, a link that fails at once would be redialled at full speed.
	stableAfter = 5 * time.Second

	// apiServerSpread multiplies a server's spread for the apiserver, to which a
	// connection costs more, and which has other work.
	apiServerSpread = 8
	// Once an outage outlasts shortOutage, the pause between tries through the apiserver
	// grows to maxAPIServerPause: unlike a dial that fails, each costs kilobytes.
	shortOutage       = time.Minute
	maxAPIServerPause = 30 * time.Second
	// While a link goes through the apiserver, the pause between probes of the link
	// port grows from minProbePause to maxProbePause.
	minProbePause = 4 * time.Second
	maxProbePause = 5 * time.Minute
)

// situation is the state of the link, as far as the schedule depends on it.
type situation struct {
	need need
	// urgent says that streams are waiting for the session to resume.
	urgent bool
	// doubted says that the server has gone silent.
	doubted bool
	// spread is the time over which the server asked its fleet to spread redials.
	spread time.Duration
	// viaAPIServer says that the link goes, or last went, through the apiserver.
	viaAPIServer bool
	// recheckAt, if set, is when the situation will change by itself.
	recheckAt time.Time
}

// schedule decides when the next attempt is due. It does no I/O.
type schedule struct {
	maxRetry time.Duration

	need     need
	due      time.Time
	since    time.Time // when the outage began
	linkedAt time.Time

	apiServerAt time.Time // before this, attempts leave the apiserver alone
	// probingSince is when links began to go through the apiserver, and probeAt
	// when to probe the link port next.
	probingSince, probeAt time.Time
}

// effectiveSpread is the spread for the way that the link goes.
func (s situation) effectiveSpread() time.Duration {
	if s.viaAPIServer || s.need == needOtherWay {
		return apiServerSpread * s.spread
	}
	return s.spread
}

// wait returns how long to sleep; none means that an attempt is due.
func (sch *schedule) wait(now time.Time, s situation) time.Duration {
	if s.need != sch.need {
		sch.need, sch.due, sch.apiServerAt = s.need, now, time.Time{}
		if !s.urgent && !s.viaAPIServer && s.need != needOtherWay {
			// Most outages are a server's restart, which the apiserver cannot cure.
			sch.apiServerAt = now.Add(upTo(min(apiServerSpread*s.spread, maxAPIServerPause)))
		}
		switch {
		case s.need == needLinkPort:
			sch.due = sch.probeAt
		case s.need == needLink && now.Sub(sch.linkedAt) < stableAfter:
			sch.due = now.Add(sch.retry(now, s))
		case s.urgent || s.need == needHandshake, s.doubted: // Heartbeats have spread a fleet's doubts.
			sch.since = now
		case s.need == needMove: // The server will not wait for longer.
			sch.since, sch.due = now, now.Add(upTo(min(s.spread, sch.maxRetry)))
		default:
			sch.since, sch.due = now, now.Add(upTo(min(s.effectiveSpread(), sch.maxRetry)))
		}
	}
	wait := maxSleep
	if s.need != needNothing {
		wait = sch.due.Sub(now)
	}
	if !s.recheckAt.IsZero() {
		wait = min(wait, max(s.recheckAt.Sub(now), time.Millisecond))
	}
	return wait
}

// attempted records an attempt's outcome, and after a failure schedules the next.
func (sch *schedule) attempted(now time.Time, s situation, linked bool) {
	if !linked && s.need == needLinkPort {
		sch.scheduleProbe(now)
		sch.due = sch.probeAt
		return
	}
	if !linked {
		sch.due = now.Add(sch.retry(now, s))
		return
	}
	// Links that follow each other closely count as one outage, so retries slow down.
	if now.Sub(sch.linkedAt) >= sch.maxRetry+stableAfter {
		sch.since = now
	}
	sch.need, sch.linkedAt = needNothing, now
}

// switchedToAPIServer notes that a link which went directly, or a first one, now
// goes through the apiserver. Call it before attempted. If the direct link lasted
// only briefly, the pause between probes goes on growing from where it was.
func (sch *schedule) switchedToAPIServer(now time.Time) {
	if sch.probingSince.IsZero() || now.Sub(sch.linkedAt) > maxProbePause {
		sch.probingSince = now
	}
	sch.scheduleProbe(now)
}

func (sch *schedule) scheduleProbe(now time.Time) {
	limit := min(max(now.Sub(sch.probingSince)/2, minProbePause), maxProbePause)
	sch.probeAt = now.Add(limit/2 + upTo(limit/2))
}

func (sch *schedule) outage(now time.Time) time.Duration { return now.Sub(sch.since) }

// connectTimeout is how much longer than the last server another may take to answer a
// SYN. It grows, so that one on another continent is found within seconds.
func (sch *schedule) connectTimeout(now time.Time) time.Duration {
	return min(2*minRetry+sch.outage(now)/8, dialTimeout)
}

func (sch *schedule) mayUseAPIServer(now time.Time) bool { return !now.Before(sch.apiServerAt) }

// apiServerFailed leaves the apiserver out of the next attempts.
func (sch *schedule) apiServerFailed(now time.Time, s situation) {
	pause := (sch.outage(now) - shortOutage) / 4
	if !s.viaAPIServer { // Otherwise the retries themselves are spread.
		pause = max(pause, upTo(2*apiServerSpread*s.spread))
	}
	if s.urgent {
		pause = min(pause, maxAPIServerPause/3)
	}
	sch.apiServerAt = now.Add(min(pause, maxAPIServerPause))
}

// dueNow makes a pending attempt due at once.
func (sch *schedule) dueNow() { sch.due, sch.apiServerAt = time.Time{}, time.Time{} }

// retry grows with the length of the outage, so a short outage ends soon after
// its cause and a long one costs little.
func (sch *schedule) retry(now time.Time, s situation) time.Duration {
	limit := min(max(now.Sub(sch.since)/2, s.effectiveSpread(), 2*minRetry), sch.maxRetry)
	switch {
	case s.urgent && sch.outage(now) < shortOutage:
		limit = min(limit, urgentRetry)
	case s.urgent:
		limit = min(limit, lateUrgentRetry)
	}
	return max(limit/4+upTo(limit*3/4), minRetry)
}

func upTo(limit time.Duration) time.Duration {
	return rand.N(max(limit, 1))
}
