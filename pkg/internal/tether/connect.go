package tether

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/uplink"
	"culvert.dev/culvert/pkg/internal/version"
	"culvert.dev/culvert/pkg/link"
)

const (
	dialTimeout      = 6 * time.Second
	handshakeTimeout = 10 * time.Second
	// A head start is how long one address may try before the next one joins in.
	minHeadStart = 100 * time.Millisecond
	maxHeadStart = 400 * time.Millisecond
)

// DefaultPort is the link port, and the port of an address that names none.
const DefaultPort = 10262

// ParseAddress reads a server's address.
func ParseAddress(text string) (uplink.Address, error) { return uplink.ParseAddress(text, DefaultPort) }

// errRecovered ends an attempt because the doubted connection proved alive.
var errRecovered = errors.New("the link recovered")

// connect tries each address once. It resumes the old session, unless the
// purpose is to leave it.
func (t *Tether) connect(ctx context.Context, old *hold, purpose need) (*hold, error) {
	// Without addresses there is no trust bundle either: the cause comes first.
	addresses, err := t.options.Addresses()
	if err != nil {
		return nil, err
	}
	if t.options.Identity.Current() == nil {
		return nil, cmp.Or(t.options.Identity.Waiting(), errors.New("no certificate yet"))
	}
	if old != nil && old.session.State() == link.Closed {
		old = nil
	}
	addresses = order(addresses, old, purpose)
	headStart := maxHeadStart
	if old != nil && purpose == needLink && !old.indirect {
		// Callers are waiting, and the path is known: a live server answers in one round trip.
		headStart = min(max(3*old.session.RTT(), minHeadStart), maxHeadStart)
	}
	if purpose == needMove {
		old = nil
	}

	var fresh *hold
	err = tryEach(ctx, t.options.Dialer, addresses, headStart, func(winner *dial) (err error) {
		if purpose == needLink && old != nil && old.session.State() == link.Connected {
			_ = winner.conn.Close()
			return errRecovered
		}
		fresh, err = t.handshake(ctx, winner, old)
		return err
	})
	return fresh, err
}

// Visit is for an errand beside the link. It calls use, which owns the
// connection, for one server after another until that succeeds.
func Visit(ctx context.Context, dialer *uplink.Dialer, addresses []uplink.Address, use func(net.Conn) error) error {
	return tryEach(ctx, dialer, order(addresses, nil, needLink), maxHeadStart, func(winner *dial) error { return use(winner.conn) })
}

// tryEach uses up addresses, and gives each connection to use until that succeeds.
func tryEach(ctx context.Context, dialer *uplink.Dialer, addresses []uplink.Address, headStart time.Duration, use func(*dial) error) error {
	var failures attemptError
	for len(addresses) > 0 {
		winner, failed := race(ctx, dialer, addresses, headStart)
		if winner != nil {
			err := use(winner)
			if err == nil || errors.Is(err, errRecovered) {
				return err
			}
			failed = append(failed, dial{address: winner.address, err: err})
		}
		for _, failure := range failed {
			failures = append(failures, fmt.Errorf("%s: %w", failure.address, failure.err))
			addresses = slices.DeleteFunc(addresses, func(a uplink.Address) bool { return a == failure.address })
		}
	}
	return failures
}

// order shuffles the addresses, so that a fleet spreads over them. The one in
// use goes first, or last when it is to be left.
func order(addresses []uplink.Address, old *hold, purpose need) []uplink.Address {
	addresses = slices.Clone(addresses)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	if old == nil {
		return addresses
	}
	place := 0
	if purpose == needMove {
		place = len(addresses) - 1
	}
	if i := slices.Index(addresses, old.address); i >= 0 {
		addresses[i], addresses[place] = addresses[place], addresses[i]
	}
	return addresses
}

type dial struct {
	address uplink.Address
	conn    net.Conn
	err     error
}

// race dials the addresses in order, starting the next when one fails or has
// had its head start. It returns the first connection, if any, and the dials
// that had failed by then.
func race(ctx context.Context, dialer *uplink.Dialer, addresses []uplink.Address, headStart time.Duration) (winner *dial, failed []dial) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	results := make(chan dial)
	for started := 0; len(failed) < len(addresses); {
		var next <-chan time.Time
		if started < len(addresses) {
			go func(address uplink.Address) {
				limited, cancel := context.WithTimeout(ctx, dialTimeout)
				defer cancel()
				conn, err := dialer.Dial(limited, address)
				results <- dial{address, conn, err}
			}(addresses[started])
			started++
			next = time.After(headStart)
		}
		select {
		case <-next:
		case result := <-results:
			if result.err != nil {
				failed = append(failed, result)
				continue
			}
			stop()
			for range started - len(failed) - 1 {
				if loser := <-results; loser.err == nil {
					_ = loser.conn.Close()
				}
			}
			return &result, failed
		}
	}
	return nil, failed
}

func (t *Tether) handshake(ctx context.Context, to *dial, old *hold) (*hold, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()

	var previous *link.Session
	var owner string
	if old != nil {
		previous, owner = old.session, ParseGreeting(old.session.PeerMeta()).Replica
	}
	identity := t.options.Identity
	ours, trust := identity.Current(), identity.Trust()
	if ours == nil {
		_ = to.conn.Close()
		return nil, errors.New("the certificate expired during the dial")
	}
	conn := tls.Client(link.Wire(to.conn), pki.ClientTLS(identity, owner))
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = to.conn.Close()
		return nil, t.explain(err, ours)
	}
	chain := conn.ConnectionState().PeerCertificates
	config := t.options.Link
	config.Indirect = config.Indirect || !uplink.Direct(to.conn)
	hello := link.Meta{VersionKey: version.String()}
	maps.Copy(hello, t.options.Hello)
	session, err := link.Connect(ctx, conn, previous, hello, &config)
	if err != nil {
		return nil, t.explain(err, ours)
	}
	return &hold{
		session:  session,
		address:  to.address,
		indirect: config.Indirect,
		ours:     ours,
		theirs:   newServerCertificate(time.Now(), chain, trust),
		greeting: ParseGreeting(session.PeerMeta()),
	}, nil
}

// explain says what a failed handshake means, and asks for a new certificate
// if the server turned ours down.
func (t *Tether) explain(err error, ours *tls.Certificate) error {
	var renew bool
	if refused, ok := errors.AsType[*link.Error](err); ok {
		renew = refused.Code == CodeStaleIdentity
	} else {
		err, renew = pki.Explain(err)
	}
	if renew {
		t.options.Identity.Renew(ours, err.Error())
	}
	return err
}

// attemptError holds one failure for each address.
type attemptError []error

func (e attemptError) Error() string {
	texts := make([]string, len(e))
	for i, err := range e {
		texts[i] = err.Error()
	}
	slices.Sort(texts)
	return "cannot link to " + strings.Join(texts, "; ")
}

func (e attemptError) Unwrap() []error { return e }
