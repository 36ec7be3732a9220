package socket

import (
	"errors"
	"net"
)

// Beneath returns the connection beneath all wrappers that have a NetConn method.
func Beneath(conn net.Conn) net.Conn {
	for {
		wrapper, ok := conn.(interface{ NetConn() net.Conn })
		if !ok {
			return conn
		}
		conn = wrapper.NetConn()
	}
}

// Reset closes the socket beneath conn without waiting for anything. Over TCP
// the peer sees an error, not the end of the data.
func Reset(conn net.Conn) {
	socket := Beneath(conn)
	if tcp, ok := socket.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = socket.Close()
}

// CloseWrite ends conn's sending side, or returns errors.ErrUnsupported.
func CloseWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
