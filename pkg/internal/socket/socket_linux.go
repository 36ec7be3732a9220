package socket

import (
	"cmp"
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const supported = true

const (
	// tcpUnsentLimit bounds what the kernel queues for a peer that reads slowly.
	tcpUnsentLimit = 128 << 10
	// unixSendBuffer holds several of a link's frames. The default holds one.
	unixSendBuffer = 512 << 10
)

func (s Socket) set(level, option, value int) {
	s.control(func(fd int) { _ = unix.SetsockoptInt(fd, level, option, value) })
}

func (s Socket) ioctl(request uint) (n int) {
	s.control(func(fd int) { n, _ = unix.IoctlGetInt(fd, request) })
	return n
}

// ReceiveBuffer returns the size of a TCP socket's receive buffer. It is zero for a
// Unix socket, whose bytes count as the sender's memory.
func (s Socket) ReceiveBuffer() (size ReceiveBuffer) {
	if !s.unix {
		s.control(func(fd int) {
			n, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
			size = ReceiveBuffer(n)
		})
	}
	return size
}

func (s Socket) setReceiveBuffer(size ReceiveBuffer) {
	s.set(unix.SOL_SOCKET, unix.SO_RCVBUF, int(size)/2) // The kernel doubles it.
}

func (s Socket) startReceiveBuffer(size ReceiveBuffer) {
	s.setReceiveBuffer(size)
	// Setting the size locks it, and with a small, locked buffer TCP negotiates no
	// window scaling. Before Linux 5.15 it cannot be unlocked, so windows end at 64 KiB.
	s.set(unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0)
	if size == Local {
		// Loopback has no congestion, and BBR's pacing would only delay each write.
		s.SetCongestion("reno")
	}
}

// SetCongestion has TCP use the congestion control of that name, if it may.
func (s Socket) SetCongestion(name string) {
	s.control(func(fd int) { _ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, name) })
}

// LimitRate has TCP space its packets to at most that rate. Zero lifts the limit.
func (s Socket) LimitRate(bytesPerSecond int) {
	s.set(unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE, cmp.Or(bytesPerSecond, -1))
}

// Congestion returns the name of TCP's congestion control.
func (s Socket) Congestion() (name string) {
	s.control(func(fd int) { name, _ = unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION) })
	return name
}

// LoadBBR returns nil if the kernel has BBR. Asking for it loads its module, if this process
// has CAP_NET_ADMIN. From then on any process may use it.
func LoadBBR() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	return os.NewSyscallError("setsockopt", unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, BBR))
}

// lockReceiveBuffer turns off the kernel's automatic tuning.
func (s Socket) lockReceiveBuffer() {
	if size := s.ReceiveBuffer(); size > 0 {
		s.setReceiveBuffer(size)
	}
}

// GrowReceiveBuffer enlarges the buffer, and the window that TCP may advertise.
func (s Socket) GrowReceiveBuffer(size ReceiveBuffer) {
	s.setReceiveBuffer(size)
	s.set(unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, int(size))
}

// AdvertiseWindow has TCP tell the peer of a larger buffer, as it does after a
// read. It reports whether the peer's data has arrived to its end. The kernel
// reports a reset only once, and may do so here.
func (s Socket) AdvertiseWindow() (ended bool, err error) {
	s.control(func(fd int) {
		_, _, err = unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
		ended = poll(fd, unix.POLLRDHUP) != 0
	})
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		err = nil
	}
	return ended, err
}

func (s Socket) setSendLimit() {
	if s.unix {
		s.set(unix.SOL_SOCKET, unix.SO_SNDBUF, unixSendBuffer)
	} else {
		s.LimitUnsent(tcpUnsentLimit)
	}
}

// LimitUnsent makes writes wait while TCP holds that many bytes that it has not sent.
func (s Socket) LimitUnsent(bytes int) { s.set(unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) }

// Backlog returns how much of what was written waits for the peer: what is
// unsent, or else what is unacknowledged beyond inFlight bytes. The latter counts
// because a peer that is short of memory drops packets even within its window.
func (s Socket) Backlog(inFlight int) int {
	all := s.unacknowledged()
	if s.unix || all == 0 {
		return all
	}
	return max(s.ioctl(unix.SIOCOUTQNSD), all-inFlight)
}

// unacknowledged returns how much of what was written the peer may still lack.
func (s Socket) unacknowledged() int { return s.ioctl(unix.SIOCOUTQ) }

// Delivered reports whether the peer is known to have acknowledged all that was written.
func (s Socket) Delivered() (all bool) {
	s.control(func(fd int) {
		queued, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		all = err == nil && queued == 0
	})
	return all
}

// TCPInfo returns what TCP has measured.
func (s Socket) TCPInfo() (measured TCPInfo) {
	s.control(func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			measured = TCPInfo{
				Retransmits: info.Total_retrans, Delivered: info.Delivered, PacketSize: int(info.Snd_mss),
				RTT: time.Duration(info.Rtt) * time.Microsecond, MinRTT: time.Duration(info.Min_rtt) * time.Microsecond,
			}
		}
	})
	return measured
}

// Flush waits until there is no Backlog, or the socket has failed, is closed or has passed its deadline.
func (s Socket) Flush(inFlight int) {
	if s.Backlog(inFlight) == 0 {
		return
	}
	// With the smallest limit, a socket counts as writable only when it is empty.
	if s.unix {
		s.set(unix.SOL_SOCKET, unix.SO_SNDBUF, 1)
	} else {
		s.LimitUnsent(1)
	}
	defer s.setSendLimit()
	emptied := func() bool {
		return s.raw.Write(func(fd uintptr) bool { return poll(int(fd), unix.POLLOUT) != 0 }) == nil
	}
	// No event tells of an acknowledgement, so poll for the rest.
	for pause := time.Millisecond; emptied() && s.Backlog(inFlight) > 0 && !s.HungUp(); pause = min(2*pause, time.Second/4) {
		time.Sleep(pause)
	}
}

func poll(fd int, events int16) int16 {
	state := []unix.PollFd{{Fd: int32(fd), Events: events}}
	for {
		if _, err := unix.Poll(state, 0); !errors.Is(err, unix.EINTR) {
			return state[0].Revents
		}
	}
}

// HungUp reports whether the connection has failed, or has ended in both directions.
func (s Socket) HungUp() (hungUp bool) {
	s.control(func(fd int) { hungUp = poll(fd, 0)&unix.POLLHUP != 0 })
	return hungUp
}

// TakeError returns why the connection failed, if no call has been told yet.
// EPIPE means that the peer had ended its data in good order before.
func (s Socket) TakeError() (err error) {
	s.control(func(fd int) { err = takeError(fd) })
	return err
}

func takeError(fd int) error {
	if n, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR); n != 0 {
		return syscall.Errno(n)
	}
	return nil
}

// WriteNow writes as much of p as the socket takes without waiting.
func (s Socket) WriteNow(p []byte) (n int, err error) {
	if rawErr := s.raw.Write(func(fd uintptr) bool {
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

// Read reads into a buffer from buffers, which it releases before each wait.
// It reads on, without waiting, for as long as each system call brings at least
// minRead bytes. It may return bytes together with an error.
func (s Socket) Read(buffers BufferSource, minRead int) (n int, err error) {
	if rawErr := s.raw.Read(func(fd uintptr) bool {
		if s.peeking != nil {
			n, err = s.peeking.readNow(int(fd), buffers.AcquireBuffer())
		} else {
			n, err = readNow(int(fd), buffers.AcquireBuffer(), minRead)
		}
		if n == 0 && err == nil {
			buffers.ReleaseBuffer()
			return false
		}
		return true
	}); rawErr != nil {
		return 0, rawErr
	}
	return n, err
}

// readNow returns neither bytes nor an error if it would have to wait.
func readNow(fd int, p []byte, minRead int) (n int, err error) {
	for n < len(p) {
		got, err := unix.Read(fd, p[n:])
		switch {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.EAGAIN):
			return n, nil
		case err != nil:
			return n, os.NewSyscallError("read", err)
		case got == 0:
			return n, io.EOF
		case got < minRead:
			return n + got, nil
		default:
			n += got
		}
	}
	return n, nil
}
