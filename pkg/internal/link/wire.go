package link

import (
	"io"
	"math"
	"net"
	"slices"
	"sync"

	"culvert.dev/culvert/pkg/internal/socket"
)

const (
	wireReadSize = 256 << 10
	// wireBusyRead is the size of a read after which more is likely to be waiting.
	wireBusyRead = 8 << 10
)

// Wire wraps the connection that goes under a link's TLS:
//
//	link.Connect(ctx, tls.Client(link.Wire(conn), config), ...)
//
// It is optional. With it, a busy link moves several TLS records in each system
// call, a slow one counts part of a record as a sign of life, and an idle one sends
// single bytes. It holds buffers only while the link is busy.
func Wire(conn net.Conn) net.Conn { return &wire{Conn: conn} }

type wire struct {
	net.Conn

	// Owned by the reader.
	progress func(bytes int)
	direct   socket.Socket // needed to read ahead, so that no buffer is held while waiting
	ahead    *chunk
	busy     bool

	mu   sync.Mutex // TLS also writes from Read and Close
	held *chunk
	rest []byte // of the record that pulses are taken from
}

// NetConn returns the wrapped connection.
func (w *wire) NetConn() net.Conn { return w.Conn }

func (w *wire) Read(p []byte) (int, error) {
	if w.ahead == nil {
		if w.busy && !w.direct.Exists() {
			w.direct = socket.Direct(w.Conn)
		}
		if !w.busy || !w.direct.Exists() {
			return w.recordRead(w.Conn.Read(p))
		}
		n, err := w.recordRead(w.direct.Read(w, math.MaxInt))
		if n == 0 {
			w.ReleaseBuffer()
			return 0, err
		}
		w.ahead.data = w.ahead.data[:n]
	}
	n := copy(p, w.ahead.unread())
	if w.ahead.read += n; len(w.ahead.unread()) == 0 {
		w.ReleaseBuffer()
	}
	return n, nil
}

// AcquireBuffer implements socket.BufferSource.
func (w *wire) AcquireBuffer() []byte {
	w.ahead = newChunk(wireReadSize)
	return w.ahead.data[:wireReadSize]
}

// ReleaseBuffer implements socket.BufferSource.
func (w *wire) ReleaseBuffer() {
	w.ahead.free()
	w.ahead = nil
}

func (w *wire) recordRead(n int, err error) (int, error) {
	w.busy = n >= wireBusyRead
	if n > 0 && w.progress != nil {
		w.progress(n)
	}
	return n, err
}

// hold collects writes, of about size bytes before encryption, until flush.
func (w *wire) hold(size int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.held = newChunk(min(size+size/32+256, 1<<maxChunkBits))
}

func (w *wire) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.held != nil && len(p) <= cap(w.held.data)-len(w.held.data) {
		w.held.data = append(w.held.data, p...)
		return len(p), nil
	}
	if err := w.writeHeld(); err != nil {
		return 0, err
	}
	return w.send(p)
}

// send finishes the record that pulses began, and then writes p.
func (w *wire) send(p []byte) (int, error) {
	rest := w.rest
	if w.rest = nil; len(rest) == 0 {
		return w.Conn.Write(p)
	}
	n, err := w.Conn.Write(append(rest, p...))
	return max(n-len(rest), 0), err
}

// pulse sends one byte of a heartbeat's TLS record, which secured makes. A whole record
// each way, at the same interval, would make an idle link cost 1.3 MB a day.
func (w *wire) pulse(secured io.Writer) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.rest) == 0 {
		w.held = newChunk(256)
		w.mu.Unlock()
		_, err := secured.Write([]byte{byte(kindHeartbeat), 0})
		w.mu.Lock()
		if w.held != nil { // Or else TLS had more to say, and all has been sent.
			w.rest = slices.Clone(w.held.data)
			w.held.free()
			w.held = nil
		}
		if err != nil || len(w.rest) == 0 {
			return err
		}
	}
	_, err := w.Conn.Write(w.rest[:1])
	w.rest = w.rest[1:]
	return err
}

func (w *wire) flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.writeHeld()
}

func (w *wire) writeHeld() (err error) {
	if w.held != nil && len(w.held.data) > 0 {
		_, err = w.send(w.held.data)
	}
	w.held.free()
	w.held = nil
	return err
}
