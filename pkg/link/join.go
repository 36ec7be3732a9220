package link

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
)

// Join copies between a and b, in both directions, until both have ended, and
// closes them. It returns the bytes copied each way and the first error.
//
// An end of file becomes CloseWrite on the other side, or Close if that has no
// such method. A failure aborts both sides, with Reset for a Stream and a TCP
// reset for a socket, so that neither takes it for a clean end. Join returns at
// once when a Stream is reset or loses its session, even if the other side blocks.
//
// If a net.Conn has a SyscallConn method, Join may write to that socket directly.
func Join(a, b io.ReadWriteCloser) (aToB, bToA int64, err error) {
	forth, back := startCopy(b, a), startCopy(a, b)
	if err = awaitCopies(forth, back); err != nil {
		var why *Error
		if !errors.As(err, &why) {
			why = &Error{CodeAborted, err.Error()}
		}
		abort(a, why)
		abort(b, why)
	} else {
		// Both have sent or refused all their data, so closing cannot lose any.
		_, _ = a.Close(), b.Close()
	}
	return forth.copied.Load(), back.copied.Load(), err
}

// copier is one direction of a Join. Its goroutine ends when either side is closed.
type copier struct {
	copied atomic.Int64
	result chan error
	// If the destination is a Stream, these tell of its end while the copy is blocked.
	stream           *Stream
	failed, unwanted <-chan struct{}
}

func startCopy(dst, src io.ReadWriteCloser) *copier {
	c := &copier{result: make(chan error, 1)}
	if st, ok := dst.(*Stream); ok {
		c.stream, c.failed, c.unwanted = st, st.failed, st.unwanted
	}
	go func() { c.result <- c.run(dst, src) }()
	return c
}

func awaitCopies(a, b *copier) error {
	aResult, bResult, aUnwanted, bUnwanted := a.result, b.result, a.unwanted, b.unwanted
	for aResult != nil || bResult != nil {
		var err error
		select {
		case err = <-aResult:
			aResult = nil
		case err = <-bResult:
			bResult = nil
		case <-aUnwanted:
			aResult, aUnwanted = nil, nil
		case <-bUnwanted:
			bResult, bUnwanted = nil, nil
		case <-a.failed:
			err = a.stream.err
		case <-b.failed:
			err = b.stream.err
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) run(dst, src io.ReadWriteCloser) error {
	var readErr, writeErr error
	if st, ok := src.(*Stream); ok {
		readErr, writeErr = st.drain(dst, &c.copied)
	} else {
		readErr, writeErr = c.pump(dst, src)
	}
	if errors.Is(readErr, io.EOF) {
		readErr, writeErr = nil, closeWrite(dst)
	}
	// The destination has closed in good order. What it sent before that may
	// still be on its way in the other direction, and must not be cut short.
	if errors.Is(writeErr, errUnwanted) || errors.Is(writeErr, syscall.EPIPE) || errors.Is(writeErr, syscall.ENOTCONN) {
		return nil
	}
	return cmp.Or(readErr, writeErr)
}

func closeWrite(w io.WriteCloser) error {
	if half, ok := w.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return w.Close()
}

func abort(side io.Closer, why *Error) {
	switch side := side.(type) {
	case interface{ Reset(*Error) }:
		side.Reset(why)
	case net.Conn:
		resetConn(side)
	default:
		_ = side.Close()
	}
}

func writeTo(dst io.Writer, p []byte) (int, error) {
	if st, ok := dst.(*Stream); ok {
		return st.write(p, true)
	}
	return dst.Write(p)
}

const (
	smallRead  = 4 << 10
	mediumRead = 32 << 10
)

// pump copies from a socket. A blocked read pins its buffer, so the buffer
// follows the size of recent reads, and the largest is charged to the budget.
func (c *copier) pump(dst io.Writer, src io.Reader) (readErr, writeErr error) {
	budget, size, charged := NewBudget(defaultBudget), smallRead, 0
	if c.stream != nil {
		budget = c.stream.mux.budget.Budget
	}
	defer func() { budget.refund(charged) }()
	for readErr == nil && writeErr == nil {
		buffer := newChunk(size)
		var n int
		if n, readErr = src.Read(buffer.data[:size]); n > 0 {
			var written int
			written, writeErr = writeTo(dst, buffer.data[:n])
			c.copied.Add(int64(written))
		}
		buffer.free()
		budget.refund(charged)
		switch size, charged = smallRead, 0; {
		case n >= mediumRead/2 && budget.free() > 2*maxQuantum:
			size, charged = maxQuantum, maxQuantum
			budget.charge(charged)
		case n >= smallRead:
			size = mediumRead
		}
	}
	if writeErr != nil {
		return nil, writeErr
	}
	return readErr, nil
}

// drain copies the stream to dst from the inbox's own chunks.
func (st *Stream) drain(dst io.Writer, copied *atomic.Int64) (readErr, writeErr error) {
	var socket syscall.RawConn
	if conn, ok := dst.(net.Conn); ok {
		socket = directSocket(conn)
	}
	st.session.mu.Lock()
	defer st.session.unlock()
	st.socket, st.delivered = socket, copied
	defer func() { st.socket = nil }()
	for st.deliveryErr == nil {
		if err := st.awaitData(); err != nil {
			return err, nil
		}
		if st.deliveryErr == nil {
			st.deliver(func(p []byte) (int, error) { return writeTo(dst, p) })
		}
	}
	return nil, st.deliveryErr
}

// deliver writes out the inbox's first chunk, releasing the lock meanwhile.
func (st *Stream) deliver(write func([]byte) (int, error)) {
	c := st.inbox.pop()
	st.delivering = true
	st.session.unlock()
	n, err := write(c.unread())
	st.delivered.Add(int64(n))
	st.session.mu.Lock()
	st.delivering, st.deliveryErr = false, err
	st.consume(c, n)
}

// deliverDirectly lets the link's reader pass new data to a joined socket that
// has room, which saves waking a goroutine. What is left is for that goroutine.
func (st *Stream) deliverDirectly() {
	if st.delivering {
		return
	}
	if socket := st.socket; socket != nil && st.deliveryErr == nil {
		st.deliver(func(p []byte) (int, error) { return writeNow(socket, p) })
	}
	if !st.inbox.empty() || st.gotEnd {
		st.readable.Broadcast()
	}
}
