//go:build !linux

package link

import (
	"errors"
	"net"
	"syscall"
)

// On other systems every heartbeat is answered, and Join uses only net.Conn.

func newTCPSocket(*net.TCPConn) kernel { return noKernel{} }

func directSocket(net.Conn) syscall.RawConn { return nil }

func writeNow(syscall.RawConn, []byte) (int, error) { return 0, errors.ErrUnsupported }

func connected(syscall.RawConn) bool { return true }
