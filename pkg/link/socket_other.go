//go:build !linux

package link

import (
	"errors"
	"net"
	"syscall"
)

// tcpSocket knows nothing on this system, so every heartbeat is answered and
// all data reaches sockets through net.Conn.
type tcpSocket struct{}

func newTCPSocket(conn *net.TCPConn) tcpSocket {
	_ = conn.SetKeepAlive(false) // Heartbeats do its job.
	return tcpSocket{}
}

func (tcpSocket) known() bool         { return false }
func (tcpSocket) limitUnsent(int)     {}
func (tcpSocket) delivered() bool     { return false }
func (tcpSocket) retransmits() uint32 { return 0 }

func directSocket(net.Conn) syscall.RawConn { return nil }

func writeNow(syscall.RawConn, []byte) (int, error) { return 0, errors.ErrUnsupported }
