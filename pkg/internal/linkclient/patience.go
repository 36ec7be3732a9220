package linkclient

import (
	"context"
	"errors"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
)

const (
	// A server has one of these, and four round trips, to answer TLS. The longer one
	// outlasts its queue of handshakes, which fills when another replica is killed.
	promptAnswer, queuedAnswer = 500 * time.Millisecond, 3 * time.Second
	// A new session ends the old one's streams. So for their sake a server that has only
	// paused gets pauseLimit more, but not beyond leaveAfter since its last byte.
	pauseLimit, leaveAfter = 6 * time.Second, 17 * time.Second
)

var errHung = errors.New("it accepted the connection, but did not answer in time")

// patience is how long TLS may take just after a link was lost. The cause may be a
// hung server, whose kernel still accepts connections. The zero value sets no limit.
type patience struct {
	each  time.Duration
	until time.Time // no handshake is given up before this
}

// newPatience sets no limit once an outage has lasted, so that a slow path still gets its link.
func newPatience(now, outageBegan time.Time, old *connection, s situation) patience {
	if old == nil || s.need != needLink || now.Sub(outageBegan) > handshakeTimeout {
		return patience{}
	}
	if old.session.State() != link.Doubted {
		return patience{each: queuedAnswer + 4*old.roundTrip}
	}
	p := patience{each: promptAnswer + 4*old.session.RTT()}
	if s.urgent {
		p.until = now.Add(min(pauseLimit-now.Sub(outageBegan), leaveAfter-old.session.Silence()))
	}
	return p
}

// await runs a handshake, and returns errHung if that takes too long.
func (p patience) await(ctx context.Context, handshake func(context.Context) error) error {
	if p.each == 0 {
		return handshake(ctx)
	}
	limited, cancel := context.WithTimeoutCause(ctx, max(p.each, time.Until(p.until)), errHung)
	defer cancel()
	err := handshake(limited)
	if err != nil && errors.Is(context.Cause(limited), errHung) {
		return errHung
	}
	return err
}
