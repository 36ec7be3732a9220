package link

import (
	"cmp"
	"errors"
	"io"
	"math"
)

const (
	// minRead is the size of buffer that needs no spare bytes: a stream's place covers it.
	minRead = 4 << 10
	// maxBlockingRead bounds the buffer for a source whose Read holds it while it waits.
	maxBlockingRead = 32 << 10
)

// readCopier is a copier whose source is not a Stream. It reads only what the destination has
// credit for, so a stalled stream holds no buffer. Nor does an idle one, if the source is a
// direct socket.
type readCopier struct {
	*copier
	budget *Budget

	size     int  // of the next buffer, if the budget allows; it follows recent reads
	sendable int  // bytes that the destination takes now
	busy     bool // the last read was large, so the next one queues in readAhead
	buffer   *chunk
	charged  int // to the budget, for the buffer
}

func (c *copier) copyFromReader() (readErr, writeErr error) {
	r := &readCopier{copier: c, budget: c.join.budget, size: minRead, sendable: math.MaxInt}
	for readErr == nil && writeErr == nil {
		c.watch.Start()
		if st := c.to.stream; st != nil {
			if r.sendable, writeErr = st.waitSendable(r.size-maxDataHeader, r.busy); writeErr != nil {
				break
			}
		}
		c.watch.Stop()
		readErr = r.read()
		c.watch.Start()
		writeErr = r.send()
	}
	if st := c.to.stream; st != nil {
		st.cancelReadAhead()
	}
	if errors.Is(writeErr, errWriteEnded) { // The old process had copied to the end.
		return io.EOF, nil
	}
	// After an interruption the next process reads the end of file again, but not a reset.
	if writeErr != nil && (readErr == nil || readErr == io.EOF || !interruption(writeErr)) { //nolint:errorlint // As in finish.
		return nil, writeErr
	}
	return readErr, nil
}

// AcquireBuffer implements socket.BufferSource. It leaves room for a header.
func (r *readCopier) AcquireBuffer() []byte {
	size := min(r.size-maxDataHeader, r.sendable, maxQuantum) + maxDataHeader
	if size > minRead {
		r.charged = 2 * chunkSize(size) // It is copied to a batch or a socket.
		if !r.charge() {
			size, r.charged = minRead, 0
		}
	}
	r.buffer = newChunk(size)
	r.buffer.data, r.buffer.read = r.buffer.data[:size], maxDataHeader
	return r.buffer.unread()
}

// shortLived reports whether a buffer is sure to be freed soon. Otherwise it may be held until
// the source has data, or until the destination reads.
func (r *readCopier) shortLived() bool { return r.from.direct && r.to.stream != nil }

func (r *readCopier) charge() bool {
	if !r.shortLived() {
		return r.budget.take(forLargeWindow, r.charged)
	}
	granted := r.budget.fitsInTransit(forTransit, r.charged)
	if granted {
		r.budget.addTransit(r.charged)
	}
	return granted
}

// ReleaseBuffer implements socket.BufferSource.
func (r *readCopier) ReleaseBuffer() {
	r.from.receiveBuffer.peerHasMore.Store(false) // There was nothing to read.
	r.release()
	if r.busy {
		r.busy = false
		r.to.stream.cancelReadAhead()
	}
}

func (r *readCopier) release() {
	r.buffer.free()
	if r.shortLived() {
		r.budget.addTransit(-r.charged)
	} else {
		r.budget.refund(r.charged)
	}
	r.buffer, r.charged = nil, 0
}

func (r *readCopier) read() (err error) {
	var n int
	fullRead := cmp.Or(r.from.receiveBuffer.fullRead(), math.MaxInt)
	if r.from.direct {
		// Read on after emptying a small receive buffer, since that lets more arrive at once.
		n, err = r.from.socket.Read(r, fullRead)
	} else {
		r.size = min(r.size, maxBlockingRead)
		n, err = r.from.Read(r.AcquireBuffer())
	}
	if n == 0 {
		r.ReleaseBuffer()
		return err
	}
	r.buffer.full = n == len(r.buffer.unread())
	r.buffer.data = r.buffer.data[:maxDataHeader+n]
	if r.size = min(max(2*n, minRead), maxPayload); r.buffer.full {
		r.size = min(max(8*n, minRead), maxPayload)
	}
	r.from.receiveBuffer.peerHasMore.Store(err == nil && (r.buffer.full || n >= fullRead))
	r.busy = r.shortLived() && (r.buffer.full || n >= min(fullRead, busyRead))
	r.from.receiveBuffer.recordRead(r.budget, n)
	return err
}

// send writes and frees what was read.
func (r *readCopier) send() error {
	defer r.release()
	switch buffer := r.buffer; {
	case buffer == nil:
		return nil
	case r.to.stream != nil:
		r.buffer = nil
		n, err := r.to.stream.write(buffer.unread(), buffer)
		r.copied.Add(int64(n))
		return err
	default:
		err := r.writeOrOwe(buffer.unread())
		r.to.socket.Flush(math.MaxInt)
		return err
	}
}
