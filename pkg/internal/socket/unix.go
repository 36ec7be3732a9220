package socket

import (
	"io"
	"net"
	"time"
)

// unixConn lets a Unix socket end in a reset. The kernel reports one to the peer only
// when a socket is closed with bytes unread, so the last byte of what the peer
// has sent is read by peeking, and stays in the queue until more comes.
type unixConn struct {
	net.Conn
	socket *net.UnixConn

	// Guarded by the socket's lock for reading.
	peeked bool // the queue's first byte has been delivered already
	burst  int  // bytes read since the queue last ran out
}

func (u *unixConn) NetConn() net.Conn { return u.socket }
func (u *unixConn) CloseWrite() error { return u.socket.CloseWrite() }

func (u *unixConn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return Direct(u).Read(ownBuffer(p), len(p))
}

// Peeked reports whether the first byte in the queue of conn's socket has been read already.
func Peeked(conn net.Conn) bool {
	u, ok := As[*unixConn](conn)
	return ok && u.peeked
}

// Inherit is Adopt for a connection from another process, which said what Peeked.
func Inherit(conn net.Conn, peeked bool) net.Conn {
	conn = Adopt(conn)
	if u, ok := conn.(*unixConn); ok {
		u.peeked = peeked
	}
	return conn
}

type ownBuffer []byte

func (b ownBuffer) AcquireBuffer() []byte { return b }
func (ownBuffer) ReleaseBuffer()          {}

// emptyQueue lets a Unix socket be closed without a reset.
func emptyQueue(conn *net.UnixConn) {
	if conn.CloseRead() == nil {
		_ = conn.SetReadDeadline(time.Time{})
		_, _ = io.Copy(io.Discard, struct{ io.Reader }{conn}) // After CloseRead it cannot block.
	}
}
