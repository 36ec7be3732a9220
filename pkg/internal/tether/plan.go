package tether

import (
	"crypto/x509"
	"math/rand/v2"
	"time"

	"culvert.dev/culvert/pkg/internal/pki"
)

type need int

const (
	needNothing   need = iota
	needLink           // there is no working connection
	needHandshake      // a certificate was renewed or is about to expire, or a relay is stopping
	needMove           // the server is draining
)

const (
	minRetry = 100 * time.Millisecond
	// urgentRetry is the longest wait while streams wait for resumption.
	urgentRetry = time.Second
	// longestSleep bounds the harm of a clock that jumps while the tether sleeps.
	longestSleep = 10 * time.Minute
	// settled is how long a link must last for its loss to be a new outage.
	// Without it, a link that fails at once would be redialled at full speed.
	settled = 5 * time.Second
)

type situation struct {
	need   need
	urgent bool
	spread time.Duration
	// lookAgain, if set, is when the situation will change by itself.
	lookAgain time.Time
}

// plan decides when the next attempt is due. It does no I/O.
type plan struct {
	maxRetry time.Duration

	need     need
	due      time.Time
	tried    bool      // an attempt at this need has failed
	since    time.Time // when the trouble began
	linkedAt time.Time
}

// wait returns how long to sleep; none means that an attempt is due.
func (p *plan) wait(now time.Time, s situation) time.Duration {
	if s.need != p.need {
		p.need, p.tried, p.due = s.need, false, now
		switch {
		case s.need == needLink && now.Sub(p.linkedAt) < settled:
			p.due = now.Add(p.retry(now, s))
		case s.urgent || s.need == needHandshake:
			p.since = now
		default:
			p.since, p.due = now, now.Add(upTo(min(s.spread, p.maxRetry)))
		}
	}
	wait := longestSleep
	if s.need != needNothing {
		wait = p.due.Sub(now)
	}
	if !s.lookAgain.IsZero() {
		wait = min(wait, max(s.lookAgain.Sub(now), time.Millisecond))
	}
	return wait
}

func (p *plan) attempted(now time.Time, s situation, linked bool) {
	if !linked {
		p.tried, p.due = true, now.Add(p.retry(now, s))
		return
	}
	if now.Sub(p.linkedAt) >= p.maxRetry+settled {
		p.since = now
	}
	p.need, p.linkedAt = needNothing, now
}

// hurry makes a pending attempt due at once.
func (p *plan) hurry() { p.due = time.Time{} }

// retry grows with the length of the trouble, so a short outage ends soon after
// its cause and a long one costs little.
func (p *plan) retry(now time.Time, s situation) time.Duration {
	limit := min(max(now.Sub(p.since)/2, s.spread, 2*minRetry), p.maxRetry)
	if s.urgent {
		limit = min(limit, urgentRetry)
	}
	return max(limit/4+upTo(limit*3/4), minRetry)
}

func upTo(limit time.Duration) time.Duration {
	return rand.N(max(limit, 1))
}

// serverCertificate tracks how long the certificate that a server showed can
// stand for it.
type serverCertificate struct {
	chain     []*x509.Certificate
	checkedBy *pki.Trust
	refreshAt time.Time // when to ask for its successor, in a new handshake
	goodUntil time.Time
}

func newServerCertificate(now time.Time, chain []*x509.Certificate, trust *pki.Trust) serverCertificate {
	// A server has renewed by 90% of the validity. If it has not, ask again
	// after half of what is left.
	leaf := chain[0]
	validity := leaf.NotAfter.Sub(leaf.NotBefore)
	refreshAt := leaf.NotAfter.Add(-validity/20 - upTo(validity/40))
	if refreshAt.Before(now) {
		refreshAt = now.Add(max(leaf.NotAfter.Sub(now)/2, minRetry))
	}
	return serverCertificate{chain: chain, checkedBy: trust, refreshAt: refreshAt, goodUntil: leaf.NotAfter}
}

// recheck gives a server whose CA has left the bundle one handshake's time to
// show a new certificate.
func (c *serverCertificate) recheck(now time.Time, trust *pki.Trust) {
	if trust == c.checkedBy {
		return
	}
	c.checkedBy = trust
	if limit := now.Add(handshakeTimeout); trust.Verify(c.chain, pki.Server) != nil && limit.Before(c.goodUntil) {
		c.refreshAt, c.goodUntil = time.Time{}, limit
	}
}

func (c *serverCertificate) nextEvent(now time.Time) time.Time {
	if now.After(c.refreshAt) {
		return c.goodUntil
	}
	return c.refreshAt
}
