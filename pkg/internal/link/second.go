package link

import (
	"bytes"
	"context"
	"errors"
	"net"
	"time"
)

// secondLifetime is how long a second connection stays open after its last ping or heartbeat. So
// it closes soon after the copy has ended, and also if it has died unnoticed.
const secondLifetime = 4 * askInterval

// ErrSecond is Accept's answer for a session's second connection, which it has added or
// turned away. Either way no link has begun or failed.
var ErrSecond = errors.New("the connection is a session's second")

var errNoFirst = &Error{CodeLinkLost, "a second connection came for a link that is not up here"}

// WantsSecond reports whether the acceptor has asked for a second connection on the present
// first one, and there is none.
func (s *Session) WantsSecond() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn != nil && s.conn.invited && s.second == nil
}

// AddSecond gives the dialing side's session a second connection to the same peer, after
// OnWantSecond. The arguments are as for Connect. On error it closes conn, and the session goes on.
func (s *Session) AddSecond(ctx context.Context, conn net.Conn, meta Meta) error {
	c := newConnection(conn)
	err := c.runHandshake(ctx, func() error {
		if err := c.writeHello(hello{second: true, version: protocolVersion, session: s.id, meta: meta}); err != nil {
			return err
		}
		theirs, err := c.readHello()
		if err == nil && (!theirs.second || theirs.session != s.id || s.id == "") {
			return errWrongHello()
		}
		return err
	})
	if err != nil {
		return err
	}
	return s.attachSecond(c)
}

// Try returns nil if the acceptor would start a session on conn, and closes conn. It offers
// that as the second connection of no session, so it displaces none.
func Try(ctx context.Context, conn net.Conn, meta Meta) error {
	err := (&Session{}).AddSecond(ctx, conn, meta)
	if why, ok := errors.AsType[*Error](err); ok && why.Code == errNoFirst.Code {
		return nil
	}
	return err
}

// answerSecond is the acceptor's half of AddSecond's handshake. held is the peer's session, if any.
func (c *connection) answerSecond(theirs hello, held *Session) error {
	if id, _ := held.resumePoint(false); id == "" || id != theirs.session {
		c.writeRefusal(errNoFirst)
		return errNoFirst
	}
	return c.writeHello(hello{second: true, version: protocolVersion, session: theirs.session})
}

func (s *Session) attachSecond(c *connection) error {
	s.mu.Lock()
	defer s.unlock()
	if s.conn == nil || s.handedOver {
		go c.close()
		return errNoFirst
	}
	s.dropSecond()
	c.tcp.LimitUnsent(maxDuplicateBytes)
	s.second, s.secondUntil, s.conn.invited = c, s.now()+secondLifetime, false
	go s.readSecond(c)
	return nil
}

func (s *Session) dropSecond() {
	if s.second != nil {
		go s.second.abort()
		s.second, s.secondUntil = nil, never
	}
}

// askForSecond is called for each acknowledgement that completes the oldest batch.
func (s *Session) askForSecond(oldest *batch, now time.Duration) {
	switch heldUp := s.duplicator.acknowledged(oldest.sentAt, now, s.pacer.minRTT); {
	case s.second != nil && s.duplicator.ask(now):
		s.second.queue(kindPing)
	case s.second == nil && heldUp && s.duplicator.ask(now):
		s.conn.queue(kindWant)
	}
}

func (s *Session) sendDuplicate(d duplicate) {
	if c := s.second; len(c.outbox) < maxDuplicateBytes && s.duplicator.allows(d, s.unacked.acked, s.pacer.limit) {
		c.outbox = appendDuplicate(c.outbox, d)
	}
}

func (s *Session) secondHasWork(c *connection) bool {
	return s.second == c && (len(c.outbox) > 0 || s.mux.hasUrgent() && s.mayAddBatch())
}

// writeSecond is writeLoop for the second connection. It puts urgent frames in the sequence
// itself, since the first connection's writer may be waiting for its socket.
func (s *Session) writeSecond(c *connection) {
	s.mu.Lock()
	defer s.unlock()
	for s.secondHasWork(c) {
		if len(c.outbox) == 0 {
			s.addBatch(s.now(), 0)
			continue
		}
		frames := c.outbox
		c.outbox = nil
		s.unlock()
		err := c.write(frames, nil)
		s.mu.Lock()
		if err != nil && s.second == c {
			s.dropSecond()
		}
	}
	c.writing = false
}

func (s *Session) readSecond(c *connection) {
	for open := true; open; {
		fr, err := c.frames.next()
		s.mu.Lock()
		switch {
		case s.second != c:
		case err != nil:
			s.dropSecond()
		default:
			s.receiveSecond(c, fr)
		}
		fr.payload.free()
		open = s.second == c
		s.unlock()
	}
}

func (s *Session) receiveSecond(c *connection, fr frame) {
	switch f := (fields{rest: fr.payload.unread()}); fr.kind {
	case kindPing:
		c.queue(kindHeartbeat)
		fallthrough
	case kindHeartbeat:
		s.secondUntil = s.now() + secondLifetime
	case kindDuplicate:
		d := f.duplicate()
		switch {
		case f.bad:
			s.close(malformed(fr.kind))
		case kind(d.frames[0]) == kindOpen && s.crowded(): // It might overtake the end that makes room for it.
		default:
			s.duplicates.add(d)
			s.applyDuplicates()
		}
	}
}

// applyDuplicates applies those whose turn has come. It does not release the lock.
func (s *Session) applyDuplicates() {
	for frames := s.duplicates.next(s.received); frames != nil; frames = s.duplicates.next(s.received) {
		reader := frameReader{source: bytes.NewReader(frames)}
		for left := len(frames); left > 0; {
			fr, err := reader.next()
			if err != nil || fr.kind < firstSequenced {
				fr.payload.free()
				s.close(malformed(kindDuplicate))
				return
			}
			left -= fr.size
			st, violation := s.apply(fr)
			if violation != nil {
				s.close(violation)
				return
			}
			if st != nil {
				st.readable.Broadcast()
			}
		}
	}
}
