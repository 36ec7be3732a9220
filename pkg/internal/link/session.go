package link

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"sync"
	"time"
)

const (
	// maxNoticeBytes bounds the notices that wait to be written.
	maxNoticeBytes = 1 << 20
	// releaseInterval is how often idle streams give back their excess credit.
	releaseInterval = 2 * time.Second

	// never stands for no time at all, among times since the session began.
	never = time.Duration(math.MaxInt64)
)

// Session is a set of streams between two peers, which outlives any one
// connection. Its methods are safe for concurrent use.
//
// An idle session costs one goroutine, which reads the connection, and one
// timer. A writer runs only while there is something to write.
type Session struct {
	id      string
	dialer  bool
	config  Config
	started time.Time
	done    chan struct{}

	mu       sync.Mutex
	state    State
	err      *Error // why it is Suspended or Closed
	changes  []stateChange
	peer     hello
	conn     *connection // nil when Suspended or Closed
	mux      mux
	handlers int // calls of OnStream that have not returned
	unacked  replayBuffer
	pacer    pacer
	received int64 // sequenced bytes applied

	second     *connection // nil unless a copy needs it; see duplicate.go
	duplicator duplicator
	duplicates duplicates

	// These serve a hand-over; see transfer.go.
	held, handedOver bool
	local            bool // the peer is the process before or after this one

	timer                                     *time.Timer
	timerAt, expireAt, releaseAt, secondUntil time.Duration
}

type stateChange struct {
	state State
	cause error
}

func newSession(id string, dialer bool, config Config, peer hello) *Session {
	s := &Session{
		id: id, dialer: dialer, config: config, started: time.Now(), done: make(chan struct{}),
		state: Suspended, unacked: replayBuffer{budget: config.Budget}, timerAt: never, expireAt: never, releaseAt: never, secondUntil: never,
	}
	s.mux = mux{lock: &s.mu, budget: sessionBudget{Budget: config.Budget}, maxStreams: config.MaxStreams, nextID: 2}
	s.mux.budget.startSize, s.mux.firstCredit = firstWindow, peer.window
	if peer.window == 0 {
		s.mux.budget.startSize, s.mux.firstCredit = smallWindow, smallWindow
	}
	if dialer {
		s.mux.nextID = 1
	}
	return s
}

// Open starts a stream without waiting for the peer; Confirmed gives its answer.
// It fails at once if the session is suspended, closed or full.
func (s *Session) Open(target Target) (*Stream, error) {
	if size := len(appendTarget(nil, target)); size > maxOpenPayload {
		return nil, &Error{CodeLimit, fmt.Sprintf("the target takes %d bytes; the limit is %d", size, maxOpenPayload)}
	}
	target.Meta = maps.Clone(target.Meta)
	s.mu.Lock()
	defer s.unlock()
	if s.handedOver {
		return nil, ErrHandedOver
	}
	if s.conn == nil {
		return nil, s.err
	}
	if limit := min(s.config.MaxStreams, s.peer.maxStreams); len(s.mux.streams) >= limit {
		return nil, tooManyStreams(limit)
	}
	if why := s.config.Budget.takePlaces(1); why != nil {
		return nil, why
	}
	st := s.mux.open(target)
	st.session = s
	return st, nil
}

// Notify sends meta, of up to 64 KiB, to the peer's OnNotice. Notices arrive in
// order, but are lost with the connection that they were sent on.
func (s *Session) Notify(meta Meta) error {
	payload := appendMeta(nil, meta)
	s.mu.Lock()
	defer s.unlock()
	if s.conn == nil {
		return s.err
	}
	if err := checkMetaSize("notice", payload, meta); err != nil {
		return err
	}
	if len(s.conn.outbox)+len(payload) > maxNoticeBytes {
		return &Error{CodeLimit, "too many notices are waiting for the peer to read them"}
	}
	s.conn.outbox = appendFrame(s.conn.outbox, kindNotice, payload)
	return nil
}

// Ping asks the peer for a sign of life, and does not wait for it. Without one,
// the session is Doubted in seconds, even if it is idle.
func (s *Session) Ping() {
	s.mu.Lock()
	defer s.unlock()
	if c := s.conn; c != nil && !c.live.pinged {
		c.queue(c.live.ping(s.now()))
	}
}

// PeerMeta returns what the peer passed to its latest Connect or Accept.
func (s *Session) PeerMeta() Meta {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.peer.meta)
}

// State returns the current state.
func (s *Session) State() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// Up reports whether the session has a connection, even a doubted one.
func (s *Session) Up() bool {
	state := s.State()
	return state == Connected || state == Doubted
}

// Silence returns the time since the peer's last byte, or zero without a connection.
func (s *Session) Silence() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn == nil {
		return 0
	}
	return s.now() - s.conn.live.receivedAt
}

// Streams returns the number of open streams.
func (s *Session) Streams() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.mux.streams)
}

// Traffic returns the bytes that streams have sent and received, with their framing.
func (s *Session) Traffic() (sent, received int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unacked.end, s.received
}

// RTT returns the smoothed round-trip time. Until one has been measured it
// returns TCP's, which may end at a proxy, or else zero.
func (s *Session) RTT() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	rtt := s.rtt()
	if rtt == 0 && s.conn != nil {
		rtt = s.conn.tcp.TCPInfo().MinRTT
	}
	return rtt
}

func (s *Session) rtt() time.Duration {
	if s.pacer.smoothedRTT == 0 && s.conn != nil {
		return s.conn.firstRTT
	}
	return s.pacer.smoothedRTT
}

// Congestion returns the congestion control that this side sends with, if there is a TCP connection.
func (s *Session) Congestion() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn == nil {
		return ""
	}
	return s.conn.congestion
}

// ResumeWindow returns how long both sides wait for a new connection.
func (s *Session) ResumeWindow() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.resumeWindow()
}

func (s *Session) resumeWindow() time.Duration {
	switch {
	case s.dialer:
		return cmp.Or(s.peer.resumeWindow, s.config.ResumeWindow)
	case s.peer.resumeWindow == 0: // An older dialer gives up then, whatever we say.
		return min(s.config.ResumeWindow, DefaultResumeWindow)
	}
	return s.config.ResumeWindow
}

// Done is closed when the session is.
func (s *Session) Done() <-chan struct{} { return s.done }

// Err returns nil until the session is closed, and then the *Error that says why.
func (s *Session) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state != Closed {
		return nil
	}
	return s.err
}

// Close ends the session and its streams with why, and tells the peer in the
// background, for at most two seconds. A nil why means CodeShutdown.
func (s *Session) Close(why *Error) {
	if why == nil {
		why = &Error{CodeShutdown, "the link was closed"}
	}
	s.mu.Lock()
	defer s.unlock()
	s.close(why)
}

func (s *Session) close(why *Error) {
	if s.state == Closed {
		return
	}
	if s.conn != nil {
		s.sayGoodbye(why)
	}
	s.dropSecond()
	s.duplicates = nil
	s.mux.close(why)
	s.unacked.acknowledge(s.unacked.end)
	if s.timer != nil {
		s.timer.Stop()
	}
	s.setState(Closed, why)
	close(s.done)
}

// suspend gives up the current connection.
func (s *Session) suspend(cause string) {
	go s.conn.abort()
	s.conn = nil
	s.dropSecond()
	s.expireAt = s.now() + s.resumeWindow()
	why := &Error{CodeLinkLost, "the link's connection was lost: " + cause}
	if s.local {
		s.close(why)
		return
	}
	s.mux.failUnconfirmed(why)
	s.setState(Suspended, why)
}

func (s *Session) setState(state State, why *Error) {
	if s.state == state {
		return
	}
	s.state, s.err = state, why
	if s.config.OnState == nil || s.handedOver {
		return
	}
	change := stateChange{state: state}
	if why != nil {
		change.cause = why
	}
	if s.changes = append(s.changes, change); len(s.changes) == 1 {
		go s.reportChanges()
	}
}

// reportChanges runs while s.changes is not empty.
func (s *Session) reportChanges() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; len(s.changes) > 0; s.changes = s.changes[1:] {
		change := s.changes[0]
		s.mu.Unlock()
		s.config.OnState(s, change.state, change.cause)
		s.mu.Lock()
	}
	s.changes = nil
}

func (s *Session) now() time.Duration { return time.Since(s.started) }

// unlock and wait release the lock after starting whatever the changes made
// under it call for, so that no other code has to remember to.
func (s *Session) unlock() {
	s.startWriter()
	s.setTimer()
	s.mu.Unlock()
}

func (s *Session) wait(c *sync.Cond) {
	s.startWriter()
	s.setTimer()
	c.Wait()
}

// setTimer only ever brings the timer forward. An early tick does no harm, and
// a busy session then seldom touches the timer.
func (s *Session) setTimer() {
	if s.state == Closed {
		return
	}
	if s.mux.excessCredit && s.releaseAt == never {
		s.releaseAt = s.now() + releaseInterval
	}
	at := min(s.expireAt, s.releaseAt, s.secondUntil)
	if c := s.conn; c != nil {
		at = min(at, c.ackAt, c.live.deadAt(), c.live.checkAt(s.rtt()), c.live.probeAt(s.mux.unconfirmed > 0))
		if s.state == Connected {
			at = min(at, c.live.doubtAt(s.rtt()))
		}
	}
	if at >= s.timerAt {
		return
	}
	s.timerAt = at
	// A pending timer is replaced: resetting it makes the runtime scan the timers of all sessions.
	if s.timer == nil || s.timer.Stop() {
		s.timer = time.AfterFunc(at-s.now(), s.tick)
	} else {
		s.timer.Reset(at - s.now())
	}
}

func (s *Session) tick() {
	s.mu.Lock()
	defer s.unlock()
	now := s.now()
	s.timerAt = never
	if now >= s.releaseAt {
		s.releaseAt = never
		s.mux.releaseIdleCredit()
	}
	if now >= s.secondUntil {
		s.dropSecond()
	}
	switch {
	case s.conn != nil:
		s.checkConnection(s.conn, now)
	case s.state == Suspended && now >= s.expireAt:
		s.close(&Error{CodeLinkLost, fmt.Sprintf("%s, and no new one came within %s", s.err.Message, s.resumeWindow())})
	}
}

func (s *Session) checkConnection(c *connection, now time.Duration) {
	if now >= c.live.deadAt() {
		s.suspend("the peer has been silent for " + (now - c.live.receivedAt).Round(time.Second).String())
		return
	}
	if now >= c.ackAt {
		c.ackNow()
	}
	switch unconfirmed := s.mux.unconfirmed > 0; {
	case now >= c.live.checkAt(s.rtt()) && c.tcp.Delivered():
		c.queue(c.live.delivered(now, s.rtt()))
	case now >= c.live.checkAt(s.rtt()):
		c.live.pulse(now) // TCP is still at it.
	case now < c.live.probeAt(unconfirmed):
	case c.live.pulses && !unconfirmed:
		c.live.pulse(now)
		c.pulseDue = true
	default:
		c.queue(c.live.ping(now))
	}
	if now >= c.live.doubtAt(s.rtt()) {
		s.setState(Doubted, &Error{CodeLinkLost, "the peer is slow to answer"})
	}
}
