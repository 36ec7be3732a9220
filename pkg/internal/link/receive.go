package link

import (
	"errors"
	"io"
	"time"
)

const (
	// Less than ackBytes is acknowledged after ackDelay, unless a reply carries
	// the acknowledgement sooner. That halves the packets of an interactive stream.
	ackBytes = 1 << 10
	ackDelay = 25 * time.Millisecond
	// Only a fast path has frames this large, and several are then in flight. One
	// acknowledgement for two saves both sides a system call and a wake-up.
	largeFrame = 64 << 10
)

// progressReader reports every read that brought bytes.
type progressReader struct {
	io.Reader
	progress func(bytes int)
}

func (r progressReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if n > 0 {
		r.progress(n)
	}
	return n, err
}

// readLoop applies c's frames until c fails or is closed. Once c is no longer
// the session's connection, its frames are read and dropped.
func (s *Session) readLoop(c *connection) {
	progress := func(bytes int) { s.bytesArrived(c, bytes) }
	if c.wire != nil {
		c.wire.progress = progress
	} else {
		c.frames.source = progressReader{c.conn, progress}
	}
	for {
		fr, err := c.frames.next()
		if err != nil {
			s.readFailed(c, err)
			return
		}
		c.partialSince = never
		if tell := s.receive(c, fr); tell != nil {
			tell()
		}
	}
}

func (s *Session) readFailed(c *connection, err error) {
	s.mu.Lock()
	var violation *Error
	switch {
	case s.conn != c:
		if c.lingering != nil {
			c.lingering.Stop()
		}
		if c.pipe != nil {
			defer c.pipe.Close()
		}
		defer c.close()
	case errors.As(err, &violation) && violation.Code == CodeProtocol:
		s.close(violation)
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		s.suspend("it was closed from the other side")
	default:
		s.suspend(err.Error())
	}
	s.unlock()
}

// bytesArrived records a sign of life, even if only part of a frame or TLS record came.
func (s *Session) bytesArrived(c *connection, bytes int) {
	s.mu.Lock()
	defer s.unlock()
	if s.conn != c {
		return
	}
	now := s.now()
	c.live.received(now, s.unacked.bytes() > 0)
	s.setState(Connected, nil)
	if bytes == 1 && c.wire != nil {
		c.pulseDue = c.pulseDue || !s.dialer
		return
	}
	// The sender of a frame that takes long to arrive must hear from us meanwhile.
	if c.partialSince = min(c.partialSince, now); now-c.partialSince >= probeInterval {
		c.partialSince = now
		c.ackNow()
	}
}

// receive applies and frees one frame. It returns a callback to make without the lock, or nil.
func (s *Session) receive(c *connection, fr frame) (tell func()) {
	s.mu.Lock()
	defer s.unlock()
	if c.pipe != nil {
		return func() { c.copyToPipe(fr) }
	}
	if s.conn == c && fr.kind >= firstSequenced {
		if violation := s.receiveSequenced(c, fr); violation != nil {
			s.close(violation)
		}
		return nil
	}
	defer fr.payload.free()
	if s.conn != c {
		return nil
	}
	f := fields{rest: fr.payload.unread()}
	switch fr.kind {
	case kindPing:
		c.ackNow()
	case kindAck:
		offset, arrivedAt, held := f.offset(), f.microseconds(), f.microseconds()
		if f.bad = f.bad || offset > s.unacked.end; !f.bad {
			s.acknowledge(c, offset, arrivedAt, held)
		}
	case kindPosition:
		c.readOffset = f.offset()
		f.bad = f.bad || c.readOffset > s.received
	case kindNotice:
		if notice := f.meta(); !f.bad && s.config.OnNotice != nil {
			return func() { s.config.OnNotice(s, notice) }
		}
	case kindWant:
		if !s.dialer {
			c.queue(kindWant)
		} else if s.config.OnWantSecond != nil {
			c.invited = true
			return func() { s.config.OnWantSecond(s) }
		}
	case kindGoodbye:
		if why := f.reason(); !f.bad {
			s.conn = nil
			go c.close()
			s.close(why)
		}
	}
	if f.bad {
		s.close(malformed(fr.kind))
	}
	return nil
}

func (s *Session) acknowledge(c *connection, offset int64, arrivedAt, held time.Duration) {
	now := s.now()
	if waiting := s.unacked.batches; len(waiting) > 0 && waiting[0].timed && waiting[0].end <= offset {
		s.askForSecond(waiting[0], now)
	}
	b := s.unacked.acknowledge(offset)
	if s.unacked.bytes() == 0 && !c.live.pinged {
		c.live.waitingSince = never
	}
	if b == nil || !b.timed {
		return
	}
	rtt := now - b.sentAt
	if held < rtt {
		rtt -= held
	}
	p := &s.pacer
	p.sample(b, delays{rtt, arrivedAt - b.sentAt}, s.unacked.end, now)
	// Asking the kernel costs a system call, so only a busy sender does.
	if b.inFlight >= minInFlight && p.loss.due(now, p.minRTT) {
		p.loss.sample(c.tcp.TCPInfo(), now, p.minRTT, p.queueTarget())
	}
	c.configure(p.tcpSettings(now))
}

func (s *Session) receiveSequenced(c *connection, fr frame) *Error {
	start := c.readOffset
	c.readOffset += int64(fr.size)
	if start < s.received { // A replay of what came over an earlier connection.
		fr.payload.free()
		if c.readOffset > s.received {
			return protocolError("a replayed frame differs from the original")
		}
		return nil
	}
	s.received, c.receivedAt = c.readOffset, s.now()
	s.pacer.recordReceived(fr.size)
	if s.duplicates.applied(start) {
		fr.payload.free()
	} else if st, violation := s.apply(fr); violation != nil {
		return violation
	} else if st != nil {
		st.deliverDirectly()
	}
	s.applyDuplicates()
	if unacked := s.received - c.acked; unacked >= ackBytes && (fr.size < largeFrame || unacked > int64(fr.size)) {
		c.ackNow()
	} else if unacked > 0 {
		c.ackAt = min(c.ackAt, c.receivedAt+ackDelay)
	}
	return nil
}

// apply gives a sequenced frame to its stream, and frees it. It returns the stream if that has data to deliver.
func (s *Session) apply(fr frame) (*Stream, *Error) {
	st, violation := s.mux.receive(fr, s.openRefusal(fr.kind))
	if st == nil || fr.kind != kindOpen {
		return st, violation
	}
	if st.session, st.unserved = s, s.held; !s.held {
		s.handlers++
		go s.serve(st)
	}
	return nil, nil
}

// crowded reports whether more than half of the streams that are allowed are open.
func (s *Session) crowded() bool {
	return len(s.mux.streams) > s.config.MaxStreams/2 || s.config.Budget.underLoad()
}

// openRefusal says why a frame of kind k may not open a stream, if it may not.
func (s *Session) openRefusal(k kind) *Error {
	switch {
	case k != kindOpen:
		return nil
	case s.config.OnStream == nil:
		return &Error{CodeForbidden, "this side of the link accepts no streams"}
	case s.handlers/2 >= s.config.MaxStreams: // A handler can outlive a stream that was reset.
		return tooManyStreams(s.config.MaxStreams)
	}
	return nil
}

func (s *Session) serve(st *Stream) {
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.handlers--
	}()
	s.config.OnStream(s, st)
}
