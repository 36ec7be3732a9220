package inbound

import (
	"net"
	"net/netip"

	"culvert.dev/culvert/pkg/internal/socket"
)

// Source returns the peer's address, unmapped and without a zone. It is zero
// unless conn runs over TCP.
func Source(conn net.Conn) netip.AddrPort { return plain(conn.RemoteAddr()) }

// Local is like Source for this end of conn.
func Local(conn net.Conn) netip.AddrPort { return plain(conn.LocalAddr()) }

func plain(addr net.Addr) netip.AddrPort {
	tcp, ok := addr.(*net.TCPAddr)
	if !ok {
		return netip.AddrPort{}
	}
	full := tcp.AddrPort()
	return netip.AddrPortFrom(full.Addr().Unmap().WithZone(""), full.Port())
}

// Replay returns conn with read put back in front of its unread bytes. The
// result has NetConn and CloseWrite, and lets go of read once it is consumed.
func Replay(conn net.Conn, read []byte) net.Conn {
	if len(read) == 0 {
		read = nil
	}
	return &replay{Conn: conn, unread: read}
}

// Rest undoes Replay: it returns the connection given to it and the bytes not
// yet replayed. Any other connection comes back as it is.
func Rest(conn net.Conn) (inner net.Conn, unread []byte) {
	if r, ok := conn.(*replay); ok {
		return r.Conn, r.unread
	}
	return conn, nil
}

type replay struct {
	net.Conn
	unread []byte
}

func (r *replay) Read(p []byte) (int, error) {
	if r.unread == nil {
		return r.Conn.Read(p)
	}
	n := copy(p, r.unread)
	if r.unread = r.unread[n:]; len(r.unread) == 0 {
		r.unread = nil
	}
	return n, nil
}

func (r *replay) Transparent() bool { return r.unread == nil }
func (r *replay) NetConn() net.Conn { return r.Conn }
func (r *replay) CloseWrite() error { return socket.CloseWrite(r.Conn) }
