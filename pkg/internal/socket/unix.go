package socket

import (
	"io"
	"net"
	"time"
)

// unixConn gives a Unix socket a reset. The kernel reports one to the peer only
// when a socket is closed with bytes unread, so the last byte of what the peer
// has sent is read by peeking, and stays in the queue until more comes.
type unixConn struct {
	net.Conn
	half *net.UnixConn

	// Guarded by the socket's lock for reading.
	kept bool // the queue's first byte has been delivered
	run  int  // bytes read since the queue last ran out
}

func (u *unixConn) NetConn() net.Conn { return u.half }
func (u *unixConn) CloseWrite() error { return u.half.CloseWrite() }

func (u *unixConn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return Direct(u).Read(ownBuffer(p), len(p))
}

type ownBuffer []byte

func (b ownBuffer) Lend() []byte { return b }
func (ownBuffer) TakeBack()      {}

// emptyQueue lets a Unix socket be closed without a reset.
func emptyQueue(conn *net.UnixConn) {
	if conn.CloseRead() == nil {
		_ = conn.SetReadDeadline(time.Time{})
		_, _ = io.Copy(io.Discard, struct{ io.Reader }{conn}) // After CloseRead it cannot block.
	}
}
