package link

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

const maxSessionID = 64

// Connect starts a session on conn, as the side that dialed. ctx bounds only the
// handshake, and meta becomes the peer's PeerMeta.
//
// If the peer still holds previous, which may be nil, Connect moves it to conn
// and returns it, even if its old connection is alive. Otherwise it returns a
// new session and closes previous. On error it closes conn and leaves previous
// as it was; if the peer refused, the error is that *Error.
func Connect(ctx context.Context, conn net.Conn, previous *Session, meta Meta, cfg *Config) (*Session, error) {
	config, c := cfg.withDefaults(), newConnection(conn)
	mine := newHello(config, meta)
	mine.session, mine.received = previous.resumePoint(true)
	mine.padding = min(config.Padding, maxPadding)
	var theirs hello
	err := c.runHandshake(ctx, func() (err error) {
		if err = c.writeHello(mine); err != nil {
			return err
		}
		sent := time.Now()
		theirs, err = c.readHello()
		c.firstRTT = time.Since(sent)
		if err == nil && (theirs.second || theirs.version != protocolVersion || theirs.session == "" || theirs.session != mine.session && theirs.received > 0) {
			return errWrongHello()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	c.live = liveness{dialer: true, heartbeat: config.Heartbeat, pulses: theirs.answersPulses && c.wire != nil && c.tcp.Exists()}
	if theirs.session == mine.session {
		return previous.attach(c, theirs, nil)
	}
	return newSession(theirs.session, true, config, theirs).attach(c, theirs, previous)
}

func errWrongHello() error { return protocolError("its hello does not answer ours") }

// Accept is Connect for the side that listened. find gets the meta of
// the peer's hello, and returns a refusal or the session that may be resumed, if any. That
// must be one of the same authenticated identity as conn's: the link itself
// checks only that the peer knows the session's id. See also ErrSecond.
func Accept(ctx context.Context, conn net.Conn, find func(Meta) (*Session, *Error), meta Meta, cfg *Config) (*Session, error) {
	var previous *Session
	config, c := cfg.withDefaults(), newConnection(conn)
	mine := newHello(config, meta)
	mine.answersPulses = c.wire != nil
	var theirs hello
	err := c.runHandshake(ctx, func() (err error) {
		if theirs, err = c.readHello(); err != nil {
			return err
		}
		mine.padding = theirs.padding
		var why *Error
		if previous, why = find(theirs.meta); why != nil {
			c.writeRefusal(why)
			return why
		}
		if theirs.second {
			return c.answerSecond(theirs, previous)
		}
		if mine.session, mine.received = previous.resumePoint(false); previous.hasMoved() {
			c.writeRefusal(ErrHandedOver) // A new session would end the one in the new process.
			return ErrHandedOver
		}
		if mine.session == "" || mine.session != theirs.session {
			mine.session, mine.received, theirs.received = rand.Text(), 0, 0
			return c.writeHello(mine)
		}
		// Queue the hello, so that it goes only after the session has moved. The dialer closes its
		// old connection on reading it, which would otherwise look like an outage.
		c.outbox, err = helloFrame(mine)
		return err
	})
	if theirs.second {
		if err == nil {
			_ = previous.attachSecond(c)
		}
		return nil, ErrSecond
	}
	if err != nil {
		return nil, err
	}
	c.live = liveness{heartbeat: min(theirs.heartbeat, maxHeartbeat)}
	if theirs.session == mine.session {
		return previous.attach(c, theirs, nil)
	}
	return newSession(mine.session, false, config, theirs).attach(c, theirs, previous)
}

// Refuse takes the place of Accept: it makes the peer's Connect return why, and
// closes conn. It takes at most two seconds after the peer's hello. It reports whether
// conn was only a session's second.
func Refuse(ctx context.Context, conn net.Conn, why *Error) (second bool) {
	_, err := Accept(ctx, conn, func(Meta) (*Session, *Error) { return nil, why }, nil, &Config{})
	return errors.Is(err, ErrSecond)
}

// writeRefusal ignores errors: the peer is turned away whether or not it hears why.
func (c *connection) writeRefusal(why *Error) {
	defer time.AfterFunc(lingerTime, c.close).Stop()
	_, _ = c.conn.Write(appendFrame(nil, kindGoodbye, appendError(nil, why)))
}

func newHello(config Config, meta Meta) hello {
	return hello{
		version: protocolVersion, heartbeat: config.Heartbeat, maxStreams: min(config.MaxStreams, 1<<30),
		meta: meta, window: firstWindow, resumeWindow: config.ResumeWindow,
	}
}

// runHandshake runs a handshake, and closes the connection if it fails or ctx ends first.
func (c *connection) runHandshake(ctx context.Context, handshake func() error) error {
	stop := context.AfterFunc(ctx, c.close)
	err := handshake()
	if !stop() {
		err = context.Cause(ctx)
	}
	if err == nil {
		return nil
	}
	c.close()
	if reason := (*Error)(nil); errors.As(err, &reason) {
		return err
	}
	return fmt.Errorf("link handshake: %w", err)
}

func helloFrame(h hello) ([]byte, error) {
	payload := appendHello(nil, h)
	if err := checkMetaSize("hello", payload, h.meta); err != nil {
		return nil, err
	}
	if h.second {
		return appendFrame(nil, kindSecond, payload), nil
	}
	return appendFrame(nil, kindHello, payload), nil
}

func (c *connection) writeHello(h hello) error {
	frame, err := helloFrame(h)
	if err == nil {
		err = c.writeParts(frame, nil)
	}
	return err
}

func (c *connection) readHello() (hello, error) {
	fr, err := c.frames.next()
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the peer hung up: %w", err)
	}
	if err != nil {
		return hello{}, err
	}
	defer fr.payload.free()
	f := fields{rest: fr.payload.unread()}
	switch fr.kind {
	case kindGoodbye:
		if why := f.reason(); !f.bad {
			return hello{}, why
		}
	case kindHello, kindSecond:
		if h := f.hello(); !f.bad && h.version >= protocolVersion && len(h.session) <= maxSessionID {
			h.second = fr.kind == kindSecond
			return h, nil
		}
	}
	return hello{}, protocolError("its first frame is not a valid hello")
}

// resumePoint returns what a hello needs to resume s, or zeros if s cannot be.
func (s *Session) resumePoint(dialer bool) (id string, received int64) {
	if s == nil || s.dialer != dialer {
		return "", 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state == Closed {
		return "", 0
	}
	return s.id, s.received
}

// attach makes c the session's connection, and closes the session that s replaces.
func (s *Session) attach(c *connection, peer hello, replaced *Session) (*Session, error) {
	if replaced != nil {
		replaced.Close(&Error{CodeReplaced, "the link was replaced by a new session; one side had restarted or given up waiting"})
	}
	s.mu.Lock()
	defer s.unlock()
	if s.handedOver && !c.local {
		go c.close()
		return nil, ErrHandedOver
	}
	if s.state == Closed {
		go c.close()
		return nil, fmt.Errorf("the session ended while it was being resumed: %w", s.err)
	}
	if peer.received > s.unacked.end {
		go c.close()
		return nil, protocolError("it claims %d bytes, but %d were sent", peer.received, s.unacked.end)
	}
	switch old := s.conn; {
	case old == nil:
	case s.dialer:
		go old.close()
	default:
		// The dialer uses the old connection until our hello reaches it, and
		// would take an early close for an outage.
		old.linger()
	}
	s.dropSecond() // The path or the certificate has changed.
	now := s.now()
	c.live.doubtTimeout, c.live.receivedAt, c.live.sentAt, c.live.waitingSince, c.live.pulsedAt = minDoubt, now, now, never, never
	s.conn, s.peer, s.pacer, s.expireAt = c, peer, newPacer(), never
	s.unacked.acknowledge(peer.received)
	s.unacked.rewind()
	c.acked = s.received
	c.ackDue = s.received > 0 // More may have come over the old connection since our hello.
	s.setState(Connected, nil)
	go s.readLoop(c)
	return s, nil
}
