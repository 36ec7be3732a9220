package link

import (
	"cmp"
	"time"
)

const (
	// sparseHeadroom is how far small writes may go beyond the pacer's limit.
	sparseHeadroom = 64 << 10
	// lowMemoryInFlight is the limit on bulk bytes in flight once the budget is spent.
	lowMemoryInFlight = 128 << 10
	// Control frames ignore the pacer. These limits stop them too, if the peer acknowledges nothing.
	maxUnackedBytes   = maxInFlight + 1<<20
	maxUnackedBatches = 16 << 10

	// minUnsent is the least that the kernel may hold of bytes that TCP has not sent yet.
	minUnsent = 16 << 10
)

func (s *Session) mayAddBatch() bool {
	return len(s.unacked.batches) < maxUnackedBatches && s.unacked.bytes() < maxUnackedBytes
}

func (s *Session) maySendBulk() bool {
	inFlight := s.unacked.bytes()
	use := forTransit
	if inFlight < lowMemoryInFlight {
		use = forMinTransit
	}
	return s.mux.hasBulk() && (inFlight < minInFlight || s.config.Budget.fitsInTransit(use, 0)) && s.pacer.allows(inFlight)
}

func (s *Session) hasWork(c *connection) bool {
	if s.conn != c {
		return len(c.outbox) > 0 && s.state == Closed
	}
	return c.ackDue || c.pulseDue || len(c.outbox) > 0 || s.unacked.hasUnwritten() ||
		s.mayAddBatch() && (s.mux.hasUrgent() || s.maySendBulk())
}

func (s *Session) startWriter() {
	if c := s.conn; c != nil && !c.writing && s.hasWork(c) {
		c.writing = true
		go s.writeLoop(c)
	}
	if c := s.second; c != nil && !c.writing && s.secondHasWork(c) {
		c.writing = true
		go s.writeSecond(c)
	}
}

// writeLoop writes until nothing is left. Its starter has set c.writing.
func (s *Session) writeLoop(c *connection) {
	s.mu.Lock()
	defer s.unlock()
	for s.hasWork(c) {
		s.writeOnce(c)
	}
	if c.writing = false; c.nextWriter != nil {
		go c.nextWriter()
	}
}

// writeInline does one write on the caller's goroutine, if one is due and no
// writer is running. It reports whether it did, having released the lock.
func (s *Session) writeInline() bool {
	c := s.conn
	if c == nil || c.writing || !s.hasWork(c) {
		return false
	}
	c.writing = true
	s.writeOnce(c)
	if s.conn != c {
		go s.writeLoop(c) // A goodbye, or the next writer, may be waiting.
	} else {
		c.writing = false
	}
	return true
}

// writeOnce writes the waiting unsequenced frames and at most one batch. It
// releases the lock while it does.
func (s *Session) writeOnce(c *connection) {
	control, b := s.takeOutput(c)
	pulse := c.pulseDue && len(control) == 0 && b == nil // Any other bytes will do in its place.
	c.pulseDue = false
	unsent := max(minUnsent, 4*s.pacer.quantum())
	s.unlock()
	var frames []byte
	if b != nil {
		frames = b.unread()
		if unsent > 2*c.unsentLimit || unsent < c.unsentLimit/2 {
			c.unsentLimit = unsent
			c.tcp.LimitUnsent(unsent) // Nothing can overtake what waits in the kernel.
		}
	}
	if pulse && c.broken == nil {
		c.broken = c.wire.pulse(c.conn)
	}
	err := c.write(control, frames)
	s.mu.Lock()
	if b != nil {
		b.unref()
	}
	if err != nil && s.conn == c {
		s.writeFailed(c, err)
	}
}

// writeFailed leaves the reader a moment to find a goodbye among what has
// already arrived. Meanwhile further writes fail too, and are kept for replay.
func (s *Session) writeFailed(c *connection, err error) {
	if c.lingering != nil {
		return
	}
	c.lingering = time.AfterFunc(ackDelay, func() {
		s.mu.Lock()
		defer s.unlock()
		if s.conn == c {
			s.suspend(err.Error())
		}
	})
}

// takeOutput returns what to write next. The caller must unref the batch.
func (s *Session) takeOutput(c *connection) (control []byte, b *batch) {
	control, c.outbox = c.outbox, nil
	if s.conn != c {
		return control, nil
	}
	now := s.now()
	if c.ackDue || s.received > c.acked {
		held := min(now-c.receivedAt, deadTimeout)
		control = appendNumbers(control, kindAck, uint64(s.received), uint64(c.receivedAt.Microseconds()), uint64(held.Microseconds()))
		c.acked, c.ackDue, c.ackAt, c.live.sentAt = s.received, false, never, now
	}
	if !s.unacked.hasUnwritten() && s.mayAddBatch() {
		if s.maySendBulk() {
			s.addBatch(now, s.pacer.quantum())
		} else if s.mux.hasUrgent() {
			s.addBatch(now, 0)
		}
	}
	if !s.unacked.hasUnwritten() {
		return control, nil
	}
	b = s.unacked.nextUnwritten()
	if b.start != c.writeOffset {
		control = appendNumbers(control, kindPosition, uint64(b.start))
	}
	c.writeOffset, c.live.sentAt = b.end, now
	c.live.expectAnswer(now)
	return control, b
}

// addBatch adds the urgent frames to the sequence, and bulk data up to quantum.
func (s *Session) addBatch(now time.Duration, quantum int) {
	frames := s.mux.takeWholeWrite(quantum)
	if frames == nil {
		frames = s.fillBatch(quantum)
	}
	if frames == nil {
		return
	}
	s.unacked.add(frames, now)
	if quantum > 0 {
		s.duplicator.sentBulk(len(frames.unread()), now)
	}
}

func (s *Session) fillBatch(quantum int) *chunk {
	var urgent func(duplicate)
	if s.second != nil {
		urgent = s.sendDuplicate
	}
	frames := newChunk(max(quantum+maxDataHeader, 2*maxUrgent))
	frames.data = s.mux.fill(frames.data, quantum, s.unacked.bytes() < s.pacer.limit+sparseHeadroom, urgent)
	switch size := len(frames.data); {
	case size == 0:
		frames.free()
		return nil
	case size <= cap(frames.data)/2: // It is kept until acknowledged, so move it to a smaller chunk.
		roomy := frames
		frames = newChunk(size)
		frames.data = append(frames.data, roomy.data...)
		roomy.free()
	}
	return frames
}

// sayGoodbye detaches the connection. That still writes the last control frames of streams
// that were closed in good order, then a goodbye with why, and is closed soon after.
func (s *Session) sayGoodbye(why *Error) {
	c := s.conn
	for _, b := range s.unacked.batches[s.unacked.written:] {
		if b.timed && b.start == c.writeOffset { // The second connection's writer added it, and it is no replay.
			c.outbox, c.writeOffset = append(c.outbox, b.unread()...), b.end
		}
	}
	if c.writeOffset == s.unacked.end {
		c.outbox = s.mux.fill(c.outbox, 0, false, nil)
	}
	c.outbox = appendFrame(c.outbox, kindGoodbye, appendError(nil, why))
	s.conn = nil
	c.linger()
	if !c.writing {
		c.writing = true
		go s.writeLoop(c)
	}
}

// write sends both parts, in one system call if it can.
func (c *connection) write(control, frames []byte) error {
	if c.broken == nil {
		c.broken = c.writeParts(control, frames)
	}
	return c.broken
}

func (c *connection) writeParts(control, frames []byte) (err error) {
	if len(control) > 0 && len(frames) > 0 && len(control)+len(frames) <= maxUrgent {
		both := newChunk(len(control) + len(frames))
		defer both.free()
		control, frames = nil, append(append(both.data, control...), frames...)
	}
	// Write the TLS records together: TLS starts with small ones, and a padded hello has to fill a packet.
	if c.wire != nil && max(len(control), len(frames)) > minQuantum {
		c.wire.hold(len(control) + len(frames))
		defer func() { err = cmp.Or(err, c.wire.flush()) }()
	}
	for _, part := range [][]byte{control, frames} {
		if len(part) > 0 && err == nil {
			_, err = c.conn.Write(part)
		}
	}
	return err
}
