package socket

import (
	"cmp"
	"io"

	"golang.org/x/sys/unix"
)

// maxKeptRun is the longest run of bytes whose last one is kept. That keeps its
// whole packet charged to the peer. One that has filled its send buffer, 208 KiB
// by default, is woken only when little is left, and so might wait for good.
const maxKeptRun = 64 << 10

// fresh returns how many bytes of the queue have not been delivered.
func (u *unixConn) fresh(fd int) int {
	n, _ := unix.IoctlGetInt(fd, unix.SIOCINQ)
	if u.kept {
		return n - 1
	}
	return n
}

func (u *unixConn) readNow(fd int, p []byte) (int, error) {
	if u.run > maxKeptRun {
		n, err := readNow(fd, p, len(p))
		if n < len(p) {
			u.run = 0
		}
		return n, err
	}
	fresh := u.fresh(fd)
	if fresh <= 0 {
		if poll(fd, unix.POLLRDHUP) != 0 && u.fresh(fd) <= 0 {
			return 0, cmp.Or(takeError(fd), io.EOF)
		}
		return 0, nil
	}
	if u.kept {
		if _, err := readNow(fd, p[:1], 0); err != nil {
			return 0, err
		}
		u.kept = false
	}
	if fresh > len(p) {
		u.run += len(p)
		return readNow(fd, p, 0)
	}
	run := u.run + fresh
	if u.run = 0; run > maxKeptRun {
		return readNow(fd, p[:fresh], 0)
	}
	n, err := readNow(fd, p[:fresh-1], 0)
	if n == fresh-1 && err == nil {
		if peeked, _, _ := unix.Recvfrom(fd, p[n:fresh], unix.MSG_PEEK); peeked == 1 {
			n, u.kept = fresh, true
		}
	}
	return n, err
}
