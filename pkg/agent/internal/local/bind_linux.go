package local

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// The agent's memory limit counts its sockets' buffers, which the kernel would
// grow to megabytes for each stalled stream. A local connection needs far less.
const (
	receiveBuffer = 256 << 10
	unsentBytes   = 128 << 10
)

// tuneSocket sets options that a connection also works without.
func tuneSocket(_, _ string, conn syscall.RawConn) error {
	return conn.Control(func(fd uintptr) {
		// Leave the choice of a source port to connect. Bind alone would pass over
		// every port in TIME_WAIT, and run out under many short requests.
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer)
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, unsentBytes)
	})
}
