package link

import (
	"errors"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// tcpSocket ignores failures, since the link works without a kernel's help.
type tcpSocket struct {
	raw syscall.RawConn
}

func newTCPSocket(conn *net.TCPConn) kernel {
	raw, err := conn.SyscallConn()
	if err != nil {
		return noKernel{}
	}
	return tcpSocket{raw}
}

func (t tcpSocket) control(f func(fd int)) {
	_ = t.raw.Control(func(fd uintptr) { f(int(fd)) })
}

func (t tcpSocket) limitUnsent(bytes int) {
	t.control(func(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) })
}

func (t tcpSocket) delivered() (all bool) {
	t.control(func(fd int) {
		queued, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		all = err == nil && queued == 0
	})
	return all
}

func (t tcpSocket) losses() (total uint32, roundTrip time.Duration) {
	t.control(func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			total, roundTrip = info.Total_retrans, time.Duration(info.Min_rtt)*time.Microsecond
		}
	})
	return total, roundTrip
}

// directSocket returns conn's socket if writeNow can be used on it.
func directSocket(conn net.Conn) syscall.RawConn {
	if socket, ok := conn.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			return raw
		}
	}
	return nil
}

// writeNow writes as much of p as the socket takes without waiting.
func writeNow(socket syscall.RawConn, p []byte) (n int, err error) {
	if rawErr := socket.Write(func(fd uintptr) bool {
		n, err = unix.SendmsgN(int(fd), p, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
		return true
	}); rawErr != nil {
		return 0, rawErr
	}
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		return 0, nil
	}
	return max(n, 0), err
}

// connected reports whether socket still has a peer.
func connected(socket syscall.RawConn) bool {
	var err error
	rawErr := socket.Control(func(fd uintptr) { _, err = unix.Getpeername(int(fd)) })
	return rawErr != nil || !errors.Is(err, unix.ENOTCONN)
}
