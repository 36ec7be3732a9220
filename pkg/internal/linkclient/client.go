// Package linkclient is the dialing side of a link. Agents use it to reach a
// server, and replicas to reach each other.
//
// A Client keeps one session with one of several servers:
//   - when the connection is cut, it resumes the session on a new one;
//   - when the server hangs, it does not wait for it, and starts a session at another;
//   - when either side renews its certificate, it moves the session to a new connection;
//   - when the server drains, it starts a session at another before the old one ends;
//   - it goes through the apiserver only while no other address answers, and
//     meanwhile probes the link port;
//   - when the session wants a second connection, it dials one.
//
// Client.Run is one loop: read the situation, ask the schedule when to act, and
// make an attempt, which dials the addresses in order and shakes hands.
package linkclient

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/throttle"
	"culvert.dev/culvert/pkg/internal/transport"
)

// GoodbyeTime is how long a process stays after closing its sessions, which tell
// their peers in the background. A peer that is not told waits for a resumption.
const GoodbyeTime = 50 * time.Millisecond

// Identity is a rotating certificate. *pki.Holder is one.
type Identity interface {
	pki.Credentials
	Waiting() error
	Changed() <-chan struct{}
	Renew(refused *tls.Certificate, reason string)
}

// AgentMaxRetry lets a fleet be back within a minute of an outage's end.
const AgentMaxRetry = 20 * time.Second

// Options configure a Client. The callbacks may be nil, and must not block.
type Options struct {
	Identity Identity
	// Addresses returns the servers, or an error that says why there are none.
	// A link that goes directly, or through the apiserver, is given up once no
	// address of that kind is left.
	Addresses func() ([]transport.Address, error)
	Dialer    *transport.Dialer
	// Link configures each session. The client sets its callbacks.
	Link link.Config
	// Hello holds further keys for each handshake.
	Hello link.Meta
	// MaxRetry is the longest wait between attempts.
	MaxRetry time.Duration
	// Stay keeps the link at a draining server, for a dialer that wants no other.
	Stay bool
	// Serve handles each stream that the server opens, with Run's context. Unlike
	// the other callbacks it may block. Without it, such streams are refused.
	Serve func(context.Context, *link.Stream)
	// Greeted is called after each handshake and each notice.
	Greeted func(protocol.Greeting)
	// Failed is called after each attempt that left the client without a link.
	Failed func(cause error)
}

// Client keeps a link up. It is safe for concurrent use.
type Client struct {
	options     Options
	changed     latest.Bell // the link's state or the server's greeting changed
	reconsider  latest.Bell // the next attempt may go better than the last
	wantsSecond latest.Bell
	repeats     *throttle.Repeats
	// leaving ends for a hand-over, and left is closed when Run has returned.
	leaving context.Context
	leave   context.CancelFunc
	left    chan struct{}
	inHello atomic.Bool

	mu      sync.Mutex
	current *connection // nil until the first link
	problem error       // why the link is not up
	loss    error       // why it went down, until that is logged
	// lastNotice is kept because a notice can arrive before its session is current.
	lastNotice notice
	// stopProbe ends a probe of the link port, which must not delay other work.
	stopProbe context.CancelFunc

	// Run's goroutine owns these.
	schedule          schedule
	paths             map[transport.Address]*path
	apiServerFailures attemptError
	draining          []*link.Session // left at draining servers to finish their streams
}

type notice struct {
	session  *link.Session
	greeting protocol.Greeting
}

// connection is a session with the facts of its latest handshake.
type connection struct {
	session   *link.Session
	address   transport.Address
	indirect  bool             // through a proxy or a WebSocket
	mtu       int              // zero unless packets must be small
	roundTrip time.Duration    // what TLS took
	ours      *tls.Certificate // nil if the session came from another process
	theirs    serverCertificate
	greeting  protocol.Greeting // guarded by Client.mu
}

// owner is the replica that holds the session.
func (c *connection) owner() string { return protocol.ParseGreeting(c.session.PeerMeta()).Replica }

// New returns a client that does nothing until it runs.
func New(options Options) *Client {
	c := &Client{
		options:     options,
		changed:     latest.NewBell(),
		reconsider:  latest.NewBell(),
		wantsSecond: latest.NewBell(),
		repeats:     throttle.New(5*time.Minute, 20),
		problem:     errors.New("no attempt to link has finished yet"),
		stopProbe:   func() {},
		schedule:    schedule{maxRetry: options.MaxRetry},
		left:        make(chan struct{}),
	}
	c.leaving, c.leave = context.WithCancel(context.Background())
	c.options.Link.OnState = c.stateChanged
	c.options.Link.OnNotice = c.noticed
	c.options.Link.OnWantSecond = c.secondWanted
	return c
}

// Linked returns the session while it has a connection, or else why not.
func (c *Client) Linked() (*link.Session, error) {
	c.mu.Lock()
	current, problem := c.current, c.problem
	c.mu.Unlock()
	if current != nil && current.session.Up() {
		return current.session, nil
	}
	return nil, problem
}

// Reconsider tells the client that the addresses or the trust bundle changed.
func (c *Client) Reconsider() { c.reconsider.Ring() }

// Run keeps the link until ctx ends, and then closes it. Call it once.
func (c *Client) Run(ctx context.Context) {
	defer close(c.left)
	defer c.closeAll()
	c.options.Link = c.linkConfig(ctx)
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(c.leaving, stop)()
	var seconds sync.WaitGroup
	defer seconds.Wait()
	seconds.Go(func() { c.addSeconds(ctx) })
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		renewed := c.options.Identity.Changed()
		c.endStranded()
		now := time.Now()
		situation := c.situation(now)
		wait := c.schedule.wait(now, situation)
		if wait <= 0 {
			c.attempt(ctx, situation)
			continue
		}
		timer.Reset(wait)
		select {
		case <-ctx.Done():
		case <-timer.C:
		case <-c.changed:
		case <-c.reconsider:
			c.schedule.dueNow()
		case <-renewed:
			c.schedule.dueNow()
		}
	}
}

func (c *Client) linkConfig(ctx context.Context) link.Config {
	config := c.options.Link
	if c.options.Serve != nil {
		config.OnStream = func(_ *link.Session, stream *link.Stream) { c.options.Serve(ctx, stream) }
	}
	return config
}

// situation reads the state of the link, after ending one whose server can no
// longer be trusted.
func (c *Client) situation(now time.Time) situation {
	c.mu.Lock()
	current := c.current
	var greeting protocol.Greeting
	if current != nil {
		greeting = current.greeting
	}
	c.mu.Unlock()
	if current == nil {
		return situation{need: needLink}
	}

	current.theirs.recheck(now, c.options.Identity.Trust())
	if now.After(current.theirs.goodUntil) {
		current.session.Close(&link.Error{Code: link.CodeForbidden, Message: "the server's certificate expired or lost its CA, and was not renewed"})
	}

	s := situation{spread: greeting.Spread, viaAPIServer: current.address.APIServer, recheckAt: current.theirs.nextEvent(now)}
	addresses, err := c.options.Addresses()
	direct, viaAPIServer := split(addresses)
	ours := c.options.Identity.Current()
	switch state := current.session.State(); {
	case state == link.Closed:
		return situation{need: needLink, spread: s.spread, viaAPIServer: s.viaAPIServer}
	case state != link.Connected:
		s.need, s.urgent, s.doubted = needLink, current.session.Streams() > 0, state == link.Doubted
	case greeting.Draining && !c.options.Stay:
		s.need = needMove
	case greeting.Redial, current.ours == nil, now.After(current.theirs.refreshAt), ours != nil && !slices.Equal(ours.Certificate[0], current.ours.Certificate[0]):
		s.need = needHandshake
	case err != nil: // Without addresses, the link stays as it is.
	case s.viaAPIServer && len(viaAPIServer) == 0, !s.viaAPIServer && len(direct) == 0:
		s.need = needOtherWay
	case s.viaAPIServer && len(direct) > 0:
		s.need = needLinkPort
	}
	return s
}

// attempt tries once to meet the situation's need, and records the outcome.
func (c *Client) attempt(ctx context.Context, s situation) {
	logger := klog.FromContext(ctx)
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	c.mu.Lock()
	old := c.current
	if c.lastNotice = (notice{}); s.need == needLinkPort {
		c.stopProbe = stop
	}
	c.mu.Unlock()

	// A link that went silent is still only doubted here, and may be lost during
	// the attempt. So the loss is logged on whichever side of it becomes known.
	c.logLoss(logger)
	fresh, err := c.connect(ctx, old, s)
	c.logLoss(logger)
	if err == nil && fresh.address.APIServer && !s.viaAPIServer {
		c.schedule.switchedToAPIServer(time.Now())
	}
	c.schedule.attempted(time.Now(), s, err == nil)
	switch {
	case err == nil:
		c.adopt(logger, old, fresh)
	case ctx.Err() != nil, errors.Is(err, errRecovered):
	case s.need == needLinkPort:
		if c.repeats.Allow(throttle.Gist(err.Error())) {
			logger.Info("The link port is out of reach; staying with the apiserver", "cause", err)
		}
	default:
		// A link may keep a forbidden way only for as long as the fleet needs to move.
		if s.need == needOtherWay && c.schedule.outage(time.Now()) > s.effectiveSpread()+handshakeTimeout {
			old.session.Close(&link.Error{Code: link.CodeForbidden, Message: "link.viaAPIServer no longer allows the way that it went"})
		}
		c.failed(logger, err)
	}
}

// adopt makes a new connection the current one.
func (c *Client) adopt(logger klog.Logger, old, fresh *connection) {
	c.apiServerFailures = nil
	resumed := old != nil && old.session == fresh.session
	if old != nil && !resumed {
		c.leaveDraining(old.session)
	}
	c.mu.Lock()
	if c.lastNotice.session == fresh.session {
		fresh.greeting = c.lastNotice.greeting
	}
	c.current = fresh
	greeting := fresh.greeting
	c.mu.Unlock()
	logger.Info("Linked", "address", fresh.address.String(), "replica", greeting.Replica, "resumed", resumed)
	c.announce(greeting)
}

// logLoss says why the link went down, once.
func (c *Client) logLoss(logger klog.Logger) {
	c.mu.Lock()
	current, loss := c.current, c.loss
	c.loss = nil
	c.mu.Unlock()
	if loss != nil {
		logger.Info("Lost the link", "address", current.address.String(), "cause", loss)
	}
}

func (c *Client) failed(logger klog.Logger, err error) {
	message := "Not linked; will keep trying"
	if c.recordFailure(err) {
		message = "Could not replace the link's connection; will keep trying"
	}
	if c.repeats.Allow(message + throttle.Gist(err.Error())) {
		logger.Info(message, "cause", err)
	}
}

func (c *Client) recordFailure(err error) (stillLinked bool) {
	c.mu.Lock()
	c.problem = err
	c.mu.Unlock()
	_, down := c.Linked()
	if down != nil && c.options.Failed != nil {
		c.options.Failed(err)
	}
	return down == nil
}

func (c *Client) stateChanged(session *link.Session, state link.State, cause error) {
	c.mu.Lock()
	if cause != nil && c.current != nil && c.current.session == session {
		c.stopProbe()
		c.problem = fmt.Errorf("the link to %s was lost: %w", c.current.address, cause)
		if state != link.Doubted {
			c.loss = cause
		}
	}
	c.mu.Unlock()
	c.changed.Ring()
}

func (c *Client) noticed(session *link.Session, meta link.Meta) {
	greeting := protocol.ParseGreeting(meta)
	c.mu.Lock()
	c.lastNotice = notice{session, greeting}
	isCurrent := c.current != nil && c.current.session == session
	if isCurrent {
		if c.current.greeting = greeting; greeting.Draining || greeting.Redial {
			c.stopProbe()
		}
	}
	c.mu.Unlock()
	if isCurrent {
		c.announce(greeting)
	}
}

func (c *Client) announce(greeting protocol.Greeting) {
	c.changed.Ring()
	if c.options.Greeted != nil {
		c.options.Greeted(greeting)
	}
}

// leaveDraining lets a session's streams finish. Its server ends it, unless too many pile up here.
func (c *Client) leaveDraining(session *link.Session) {
	const most = 4
	c.draining = slices.DeleteFunc(append(c.draining, session), func(s *link.Session) bool { return s.State() == link.Closed })
	if len(c.draining) > most {
		c.draining[0].Close(&link.Error{Code: link.CodeReplaced, Message: "the link has moved to another replica"})
		c.draining = slices.Delete(c.draining, 0, 1)
	}
}

// endStranded does not let the streams at a draining server wait for a resumption, which only the current session gets.
func (c *Client) endStranded() {
	for _, session := range c.draining {
		if !session.Up() {
			session.Close(&link.Error{Code: link.CodeLinkLost, Message: "the connection to a stopping replica was lost"})
		}
	}
}

func (c *Client) closeAll() {
	if c.leaving.Err() != nil {
		return
	}
	c.mu.Lock()
	if c.current != nil {
		c.draining = append(c.draining, c.current.session)
	}
	c.mu.Unlock()
	for _, session := range c.draining {
		session.Close(&link.Error{Code: link.CodeShutdown, Message: "it is stopping"})
	}
	time.Sleep(GoodbyeTime)
}
