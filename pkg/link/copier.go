package link

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
)

const (
	smallRead  = 4 << 10
	mediumRead = 32 << 10
)

// copier is one direction of a Join. Its goroutine ends when either side is closed.
type copier struct {
	dst    io.WriteCloser
	socket syscall.RawConn // dst's, if it takes direct writes
	stream *Stream         // dst, if it is one
	// The stream's channels, which tell of its end even while the copy is blocked.
	failed, unwanted <-chan struct{}

	copied atomic.Int64
	result chan error

	writing  sync.Mutex // held during each write to dst
	writeErr error
}

func newCopier(dst io.WriteCloser) *copier {
	c := &copier{dst: dst, result: make(chan error, 1)}
	switch dst := dst.(type) {
	case *Stream:
		c.stream, c.failed, c.unwanted = dst, dst.failed, dst.unwanted
	case net.Conn:
		c.socket = directSocket(dst)
	}
	return c
}

// run copies src to its end. opposite is the copier that writes to src.
func (c *copier) run(src io.Reader, opposite *copier) error {
	var readErr, writeErr error
	if st, ok := src.(*Stream); ok {
		readErr, writeErr = st.drain(c)
	} else {
		readErr, writeErr = c.pump(src)
	}
	if readErr == io.EOF { //nolint:errorlint // An error that only wraps io.EOF is no clean end.
		if readErr = opposite.swallowedReset(); readErr == nil {
			writeErr = c.closeWrite()
		}
	}
	// The destination has closed in good order. What it sent before that may
	// still be on its way in the other direction, and must not be cut short.
	if errors.Is(writeErr, errUnwanted) || errors.Is(writeErr, syscall.EPIPE) || errors.Is(writeErr, syscall.ENOTCONN) {
		return nil
	}
	return cmp.Or(readErr, writeErr)
}

// swallowedReset returns the error if a write learnt that dst was reset. The
// kernel reports a reset only once, and gives later reads an end of file.
func (c *copier) swallowedReset() error {
	if c.socket == nil || connected(c.socket) {
		return nil
	}
	c.writing.Lock() // No write blocks on a disconnected socket.
	defer c.writing.Unlock()
	if errors.Is(c.writeErr, syscall.EPIPE) {
		return nil
	}
	return c.writeErr
}

// write writes all of p or, unless wait is set, what c.socket takes at once.
func (c *copier) write(p []byte, wait bool) (n int, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	switch {
	case c.writeErr != nil:
	case wait:
		n, c.writeErr = c.dst.Write(p)
	default:
		n, c.writeErr = writeNow(c.socket, p)
	}
	c.copied.Add(int64(n))
	return n, c.writeErr
}

func (c *copier) closeWrite() error {
	if half, ok := c.dst.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return c.dst.Close()
}

// pump copies from a socket. A blocked read pins its buffer, so the buffer
// follows the size of recent reads, and the largest is charged to the budget.
func (c *copier) pump(src io.Reader) (readErr, writeErr error) {
	budget, size, charged := NewBudget(defaultBudget), smallRead, 0
	if c.stream != nil {
		budget = c.stream.mux.budget.Budget
	}
	defer func() { budget.refund(charged) }()
	for readErr == nil && writeErr == nil {
		buffer := newChunk(size)
		var n int
		n, readErr = src.Read(buffer.data[maxDataHeader:size])
		buffer.data, buffer.read = buffer.data[:maxDataHeader+n], maxDataHeader
		writeErr = c.send(buffer)
		budget.refund(charged)
		switch size, charged = smallRead, 0; {
		case n >= mediumRead/2 && budget.free() > 2*maxQuantum:
			size, charged = maxQuantum, maxQuantum
			budget.charge(charged)
		case n >= smallRead/2:
			size = mediumRead
		}
	}
	if writeErr != nil {
		return nil, writeErr
	}
	return readErr, nil
}

// send writes and frees what pump has read.
func (c *copier) send(buffer *chunk) error {
	p := buffer.unread()
	if c.stream != nil && len(p) > 0 {
		n, err := c.stream.write(p, buffer)
		c.copied.Add(int64(n))
		return err
	}
	defer buffer.free()
	if len(p) == 0 {
		return nil
	}
	_, err := c.write(p, true)
	return err
}

// drain copies the stream to c from the inbox's own chunks.
func (st *Stream) drain(c *copier) (readErr, writeErr error) {
	st.session.mu.Lock()
	defer st.session.unlock()
	st.joined = c
	for writeErr == nil {
		if err := st.awaitData(); err != nil {
			return err, nil
		}
		writeErr = st.deliver(true)
	}
	st.joined = nil
	return nil, writeErr
}

// deliver writes out the inbox's first chunk, releasing the lock meanwhile.
func (st *Stream) deliver(wait bool) error {
	c, to := st.inbox.pop(), st.joined
	st.delivering = true
	st.session.unlock()
	n, err := to.write(c.unread(), wait)
	st.session.mu.Lock()
	st.delivering = false
	st.consume(c, n)
	return err
}

// deliverDirectly lets the link's reader pass new data to a joined socket that
// has room, which saves waking drain. What is left over is for drain.
func (st *Stream) deliverDirectly() {
	if st.delivering {
		return
	}
	if st.joined != nil && st.joined.socket != nil {
		_ = st.deliver(false) // After an error the data stays, and drain meets the error again.
	}
	if !st.inbox.empty() || st.gotEnd {
		st.readable.Broadcast()
	}
}
