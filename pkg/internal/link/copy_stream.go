package link

import (
	"io"
	"math"
	"net"
)

// copyTo copies the stream to c's destination, straight from the inbox's chunks. Bytes count
// against the window until they have left the socket that they were written to, so the window
// bounds the kernel's memory too.
func (st *Stream) copyTo(c *copier) (readErr, writeErr error) {
	st.session.mu.Lock()
	defer st.session.unlock()
	st.joined = c
	for readErr == nil && writeErr == nil {
		switch {
		case st.err != nil:
			readErr = st.err
		case st.closed:
			readErr = net.ErrClosed
		case st.delivering:
			st.session.wait(&st.readable)
		case st.interrupted:
			readErr = errInterrupted
		case !st.inbox.empty() && c.to.stream != nil && st.inbox.head.read >= maxDataHeader:
			writeErr = st.forward()
		case !st.inbox.empty():
			writeErr = st.deliver(true)
		case st.flushDue():
			st.flush()
		case st.gotEnd:
			readErr = io.EOF
		default:
			st.session.wait(&st.readable)
		}
	}
	st.joined = nil
	st.consumeQueued(0)
	return readErr, writeErr
}

// deliver writes out the inbox's first chunk, releasing the lock meanwhile.
func (st *Stream) deliver(wait bool) error {
	c, to := st.inbox.pop(), st.joined
	// Asking for the socket's backlog costs a system call, so ask only when credit depends on it.
	queued, allowance := st.queued, st.unackedAllowance()
	ask := st.window.waitsForReader() || queued+len(c.unread()) >= st.window.step() || !to.to.socket.Exists()
	st.delivering = true
	st.session.unlock()
	n, err := to.write(c.unread(), wait)
	if queued += n; ask {
		queued = min(queued, to.to.socket.Backlog(allowance))
	}
	st.session.mu.Lock()
	st.delivering = false
	st.advance(c, n)
	st.queued += n
	st.consumeQueued(queued)
	return err
}

// forward is deliver without a copy, for a destination that is a Stream. That keeps the chunk.
func (st *Stream) forward() error {
	c, to := st.inbox.pop(), st.joined
	st.delivering = true
	st.session.unlock()
	n, err := to.to.stream.write(c.unread(), c)
	to.copied.Add(int64(n))
	st.session.mu.Lock()
	st.delivering = false
	st.consume(n)
	return err
}

// risksAnswer reports whether a write now could make the target drop the rest of its answer.
func (c *copier) risksAnswer() bool {
	return c == &c.join.toTarget && c.to.receiveBuffer.answerAtRisk(c.join.budget)
}

// unackedAllowance is how many bytes count as gone once the socket has sent them, although
// they are not acknowledged. Even a healthy peer delays its acknowledgements.
func (st *Stream) unackedAllowance() int {
	if st.gotEnd {
		return math.MaxInt
	}
	return st.window.size / 2
}

// flushDue reports whether the bytes in the socket's queue hold up credit or the end of file.
// If not, more data can come, and the backlog is checked again then.
func (st *Stream) flushDue() bool {
	return st.queued > 0 && (st.gotEnd || st.window.waitsForReader())
}

// flush waits for the socket's queue to empty, releasing the lock meanwhile.
func (st *Stream) flush() {
	to, allowance := st.joined.to, st.unackedAllowance()
	st.delivering = true
	st.session.unlock()
	to.socket.Flush(allowance)
	st.session.mu.Lock()
	st.delivering = false
	st.consumeQueued(0)
}

// consumeQueued makes room in the window for the queued bytes, except those still left in the socket.
func (st *Stream) consumeQueued(left int) {
	st.consume(st.queued - left)
	st.queued = left
}

// deliverDirectly lets the link's reader write new data to a joined socket that has room,
// which saves waking copyTo. Whatever does not fit is left for copyTo.
func (st *Stream) deliverDirectly() {
	if st.delivering {
		return
	}
	if st.joined != nil && st.joined.to.direct && !st.joined.risksAnswer() {
		_ = st.deliver(false) // After an error the data stays, and copyTo meets the error again.
	}
	if !st.inbox.empty() || st.gotEnd || st.flushDue() || st.err != nil || st.closed || st.interrupted {
		st.readable.Broadcast()
	}
}
