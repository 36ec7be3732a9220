package link

import (
	"container/list"
	"context"
	"errors"
	"io"
	"net"
	"sync"
)

var (
	errPeerClosed = &Error{CodeAborted, "the far end closed the stream and reads no more"}
	errWriteEnded = errors.New("write on a stream after CloseWrite")
)

// Stream is one two-way byte stream of a session. Its methods are safe for
// concurrent use. Whoever gets a stream must Close or Reset it.
type Stream struct {
	session *Session
	mux     *mux
	id      uint64
	target  Target

	answered chan struct{} // closed on confirmation or failure

	// The session's lock guards the rest.
	err                    *Error
	confirmed, closed      bool
	onStop                 func(error) // see setOnStop
	due                    controlSet
	sentTo                 int64 // where its last frame ends in the sequence
	urgentEntry, bulkEntry *list.Element
	readEntry              *list.Element
	reserved               int // its share of readAhead.reserved

	writable                sync.Cond
	pending                 []byte // the rest of the current Write; the caller's memory
	buffer                  *chunk // holds pending, if the link may keep that memory
	credit                  int
	writing, active         bool
	blocked                 bool // it has run out of credit since its last release
	ended, sentEnd, gotStop bool
	sparse                  bool // pending may go ahead of bulk data
	sparseUsed              int
	sparseSince             int64

	readable   sync.Cond
	inbox      chunkQueue
	window     window
	gotEnd     bool
	delivering bool    // a chunk from the inbox is being written out, unlocked
	joined     *copier // where Join wants the data
	queued     int     // written to that copier's socket, and perhaps still there

	// These serve a hand-over; see transfer.go.
	unserved, interrupted, moved bool
	unsent                       []byte // the rest of an interrupted write's buffer
}

// Target returns what the opener asked for.
func (st *Stream) Target() Target { return st.target }

// Confirm tells the opener that its target was reached. Writing or closing the
// writing half confirms too. On the opener's side it does nothing.
func (st *Stream) Confirm() {
	st.session.mu.Lock()
	defer st.session.unlock()
	st.confirm()
}

func (st *Stream) confirm() {
	if !st.mux.openedHere(st.id) && !st.confirmed && st.err == nil {
		st.answer(true)
		st.queueControl(dueConfirm)
		st.sendEarlyCredit()
	}
}

// sendEarlyCredit sends credit for the peer's answer along with what it answers, which saves a round trip.
func (st *Stream) sendEarlyCredit() {
	size := requestWindow
	if st.mux.openedHere(st.id) {
		size = smallWindow
	}
	if !st.gotEnd && !st.closed && st.window.growEarly(size) {
		st.queueControl(dueCredit)
	}
}

// setOnStop has onStop called, on a goroutine of its own, when the stream fails and when the
// peer reads no more. That reaches a copier that is blocked on its other side.
func (st *Stream) setOnStop(onStop func(error)) {
	st.session.mu.Lock()
	defer st.session.mu.Unlock()
	if st.onStop = onStop; st.err != nil || st.gotStop {
		st.callOnStop()
	}
}

func (st *Stream) callOnStop() {
	switch {
	case st.onStop == nil:
	case st.err != nil:
		go st.onStop(st.err)
	default:
		go st.onStop(errPeerClosed)
	}
}

// answer ends the wait for confirmation, unless it has ended already.
func (st *Stream) answer(confirmed bool) {
	select {
	case <-st.answered:
	default:
		st.confirmed = confirmed
		close(st.answered)
		if st.mux.openedHere(st.id) {
			st.mux.unconfirmed--
		}
	}
}

// Confirmed waits until the stream is confirmed, or returns the *Error with
// which it was refused or lost, or the cause of ctx's end.
func (st *Stream) Confirmed(ctx context.Context) error {
	select {
	case <-st.answered:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	st.session.mu.Lock()
	defer st.session.mu.Unlock()
	switch {
	case st.confirmed:
		return nil
	case st.err != nil:
		return st.err
	}
	return net.ErrClosed
}

// Read returns io.EOF only after the peer closed its writing half and every
// byte before that was read. A reset or a lost session gives an *Error.
func (st *Stream) Read(p []byte) (int, error) {
	st.session.mu.Lock()
	defer st.session.unlock()
	if err := st.awaitData(); err != nil {
		return 0, err
	}
	n := 0
	for n < len(p) && !st.inbox.empty() {
		c := st.inbox.pop()
		copied := copy(p[n:], c.unread())
		st.advance(c, copied)
		st.consume(copied)
		n += copied
	}
	return n, nil
}

func (st *Stream) awaitData() error {
	for {
		switch {
		case st.err != nil:
			return st.err
		case st.closed:
			return net.ErrClosed
		case st.interrupted:
			return errInterrupted
		case !st.inbox.empty():
			return nil
		case st.gotEnd:
			return io.EOF
		}
		st.session.wait(&st.readable)
	}
}

// advance takes n bytes off a chunk popped from the inbox, and puts back the rest.
func (st *Stream) advance(c *chunk, n int) {
	if c.read += n; len(c.unread()) > 0 && st.err == nil && !st.closed {
		st.inbox.pushFront(c)
	} else {
		c.free()
	}
}

// consume makes room in the window.
func (st *Stream) consume(n int) {
	if n > 0 && st.err == nil && !st.closed {
		st.window.consume(n)
		st.returnCredit()
	}
}

func (st *Stream) returnCredit() {
	if st.window.creditDue() && !st.gotEnd {
		st.queueControl(dueCredit)
	}
}

// Write returns once the link has taken all of p, which it keeps until the peer
// has it. It waits while the peer's reader lags or the session is suspended.
func (st *Stream) Write(p []byte) (int, error) { return st.write(p, nil) }

// write is Write with an optional buffer: the chunk whose unread part is p, with room for a
// header before it. write then owns the chunk, and may send it without a copy.
//
// With a buffer it also writes to the connection itself, if nobody else is writing. That saves
// a goroutine switch, but a reset cannot interrupt it, and it doubles the goroutine's stack.
func (st *Stream) write(p []byte, buffer *chunk) (int, error) {
	s := st.session
	s.mu.Lock()
	defer s.unlock()
	for st.writing && st.writeError() == nil {
		s.wait(&st.writable)
	}
	if err := st.writeError(); err != nil {
		st.freeBuffer(buffer, p)
		return 0, err
	}
	st.confirm()
	st.sendEarlyCredit()
	st.writing, st.buffer = true, buffer
	st.queueWrite(p, s.unacked.acked, s.unacked.end)
	for len(st.pending) > 0 && st.writeError() == nil {
		if buffer == nil || s.config.Budget.underLoad() || !s.writeInline() {
			s.wait(&st.writable)
		}
	}
	n := len(p) - len(st.pending)
	st.freeBuffer(st.buffer, st.pending)
	st.pending, st.buffer, st.writing = nil, nil, false
	st.mux.schedule(st)
	st.writable.Broadcast()
	if n < len(p) {
		return n, st.writeError()
	}
	return n, nil
}

// freeBuffer frees a write's buffer, of which rest was not sent.
func (st *Stream) freeBuffer(buffer *chunk, rest []byte) {
	if st.interrupted && buffer != nil {
		st.unsent = append(st.unsent, rest...)
	}
	buffer.free()
}

func (st *Stream) writeError() error {
	switch {
	case st.err != nil:
		return st.err
	case st.closed:
		return net.ErrClosed
	case st.ended:
		return errWriteEnded
	case st.gotStop:
		return errPeerClosed
	case st.interrupted:
		return errInterrupted
	}
	return nil
}

// CloseWrite gives the peer an end of file after what has been written,
// including a Write in progress. Reading goes on.
func (st *Stream) CloseWrite() error {
	st.session.mu.Lock()
	defer st.session.unlock()
	for st.writing && st.writeError() == nil {
		st.session.wait(&st.writable)
	}
	if st.err != nil {
		return st.err
	}
	st.end()
	return nil
}

func (st *Stream) end() {
	if !st.ended {
		st.confirm()
		st.ended = true
		st.queueControl(dueEnd)
	}
}

// Close ends both halves. The peer still reads what was written, and then an
// end of file; its writes fail. Closing a stream in the middle of a Write, or
// without having confirmed it, resets it instead.
func (st *Stream) Close() error {
	st.session.mu.Lock()
	defer st.session.unlock()
	switch {
	case st.closed || st.err != nil || st.moved:
	case len(st.pending) > 0 && !st.gotStop, !st.confirmed && !st.mux.openedHere(st.id):
		st.reset(&Error{CodeAborted, "the stream was closed before it was complete"})
	default:
		st.end()
		if !st.gotEnd {
			st.queueControl(dueStop)
		}
		st.closed = true
		st.discard()
		st.removeIfDone()
	}
	return nil
}

// Reset aborts the stream: both sides get why, and unread data is dropped.
// After Close it does nothing.
func (st *Stream) Reset(why *Error) {
	if why == nil {
		why = &Error{CodeAborted, "the stream was aborted"}
	}
	st.session.mu.Lock()
	defer st.session.unlock()
	if !st.moved {
		st.reset(why)
	}
}

func (st *Stream) reset(why *Error) {
	if st.err != nil || st.closed {
		return
	}
	st.fail(why)
	if st.due&dueOpen != 0 {
		st.mux.remove(st) // The peer never heard of it.
	}
	st.queueControl(dueReset)
}

func (st *Stream) fail(why *Error) {
	if st.err == nil {
		st.err = why
		st.callOnStop()
		st.discard()
	}
}

// discard frees what the stream holds, and wakes everyone who waits on it.
func (st *Stream) discard() {
	st.answer(false)
	st.inbox.clear()
	st.window.close()
	st.due &^= dueCredit
	st.mux.schedule(st)
	st.readable.Broadcast()
	st.writable.Broadcast()
}
