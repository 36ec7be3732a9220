package link

import (
	"cmp"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
)

// copier is one direction of a join.
type copier struct {
	join     *join
	from, to *side
	opposite *copier
	watch    *socket.Watch // on from, while this copier does not read it
	copied   atomic.Int64
	owed     []byte // read but not written, around a hand-over

	done bool // guarded by the join's lock

	writing  sync.Mutex // held during each write, and guards the rest
	writeErr error
	ended    bool // to has been given the end of file
}

func (c *copier) init(j *join, from, to *side, opposite *copier) {
	c.join, c.from, c.to, c.opposite = j, from, to, opposite
	c.watch = from.socket.Watch(opposite.hungUp)
}

// run copies to the end of the source, and returns when the join is over.
func (c *copier) run() {
	var readErr, writeErr error
	if len(c.owed) > 0 {
		c.watch.Start()
		writeErr = c.writeOrOwe(c.owed)
	}
	switch {
	case writeErr != nil:
	case c.from.stream != nil:
		readErr, writeErr = c.from.stream.copyTo(c)
	default:
		readErr, writeErr = c.copyFromReader()
	}
	c.finish(readErr, writeErr)
	c.join.copied()
	// Nobody reads the source any more, but the other direction may go on.
	c.watch.Start()
	<-c.join.over
	c.watch.Stop()
	c.join.budget.refund(c.from.receiveBuffer.close())
}

// finish passes on the way in which the copy ended: an end of file, a failure, or a
// destination that reads no more.
func (c *copier) finish(readErr, writeErr error) {
	if readErr == io.EOF { //nolint:errorlint // An error that only wraps io.EOF is no clean end.
		if readErr = c.opposite.resetSeenByWrite(); readErr == nil {
			c.stopped(c.closeWrite())
			return
		}
	}
	if readErr != nil {
		c.join.fail(readErr)
		return
	}
	if c.stopped(writeErr); closedByPeer(writeErr) {
		// Discard the rest: a source that is blocked in a write might never read its answer.
		c.watch.Stop()
		if _, err := io.Copy(io.Discard, c.from); err != nil {
			c.join.fail(err)
		}
	}
}

// closedByPeer reports whether a write failed because the destination has closed in
// good order. What it sent before may still be on its way, and must not be cut short.
func closedByPeer(err error) bool {
	return errors.Is(err, errPeerClosed) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ENOTCONN)
}

// stopped ends this direction. Any error but a closedByPeer one aborts both.
func (c *copier) stopped(err error) {
	if err != nil && !closedByPeer(err) {
		c.join.fail(err)
		return
	}
	if err != nil && c == &c.join.toCaller && !c.join.callerGone.Swap(true) {
		c.join.watchProgress(c.opposite.copied.Load(), time.Now())
	}
	c.join.done(c)
}

// resetSeenByWrite returns the error if a write learnt that the destination was
// reset. The kernel reports a reset only once, and gives later reads an end of file.
func (c *copier) resetSeenByWrite() error {
	if !c.to.socket.HungUp() {
		return nil
	}
	c.writing.Lock() // No write blocks on such a socket.
	defer c.writing.Unlock()
	if closedByPeer(c.writeErr) {
		return nil
	}
	return c.writeErr
}

// hungUp is called at each poll that finds the destination hung up while the opposite copier
// is not reading it.
func (c *copier) hungUp() {
	c.writing.Lock()
	if c.writeErr == nil || closedByPeer(c.writeErr) {
		c.writeErr = cmp.Or(c.to.socket.TakeError(), c.writeErr)
	}
	if c.writeErr == nil && !c.ended {
		c.writeErr = syscall.EPIPE // A Unix socket has no error to report when its peer closes.
	}
	err := c.writeErr
	c.writing.Unlock()
	if err != nil {
		c.stopped(err)
	}
}

// write writes all of p or, unless wait is set, what a direct socket takes at once.
func (c *copier) write(p []byte, wait bool) (n int, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if wait && c.writeErr == nil && c.risksAnswer() {
		c.writeErr = c.to.receiveBuffer.receiveAnswer(c.join.budget)
	}
	switch {
	case c.writeErr != nil:
	case wait:
		n, c.writeErr = c.to.Write(p)
	default:
		n, c.writeErr = c.to.socket.WriteNow(p)
	}
	c.copied.Add(int64(n))
	return n, c.writeErr
}

// writeOrOwe keeps what it could not write.
func (c *copier) writeOrOwe(p []byte) error {
	n, err := c.write(p, true)
	c.owed = append([]byte(nil), p[n:]...)
	return err
}

func (c *copier) closeWrite() error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.ended = true; c.writeErr == nil {
		c.writeErr = c.to.closeWrite()
	}
	return c.writeErr
}
