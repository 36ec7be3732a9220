package link

import (
	"errors"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// tcpSocket tunes and questions the kernel's end of a connection. The zero
// value does nothing. Failures are ignored: the link works without any of this.
type tcpSocket struct {
	raw syscall.RawConn
}

func newTCPSocket(conn *net.TCPConn) tcpSocket {
	_ = conn.SetKeepAlive(false) // Heartbeats do its job.
	raw, err := conn.SyscallConn()
	if err != nil {
		return tcpSocket{}
	}
	return tcpSocket{raw}
}

func (t tcpSocket) known() bool { return t.raw != nil }

func (t tcpSocket) control(f func(fd int)) {
	if t.known() {
		_ = t.raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}

// limitUnsent keeps data that TCP cannot send yet out of the kernel, where
// nothing could overtake it.
func (t tcpSocket) limitUnsent(bytes int) {
	t.control(func(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) })
}

// delivered reports whether the far end of TCP has acknowledged all that was written.
func (t tcpSocket) delivered() (all bool) {
	t.control(func(fd int) {
		queued, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
		all = err == nil && queued == 0
	})
	return all
}

func (t tcpSocket) retransmits() (total uint32) {
	t.control(func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			total = info.Total_retrans
		}
	})
	return total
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
