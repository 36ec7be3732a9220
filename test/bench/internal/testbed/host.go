// Package testbed makes the hosts and the network that a tunnel is measured on.
//
// A host is a network namespace without a name and with no way out. Nothing is
// changed outside it, and the kernel removes it, with its processes, when the
// benchmark ends in any way.
package testbed

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// Host is a network namespace, held by one thread that runs whatever must
// happen inside it.
type Host struct {
	thread int
	calls  chan func()
	closed chan struct{}
}

// newHost returns a host that has only a loopback interface.
func newHost() (*Host, error) {
	h := &Host{calls: make(chan func()), closed: make(chan struct{})}
	entered := make(chan error)
	go h.serve(entered)
	if err := <-entered; err != nil {
		return nil, fmt.Errorf("making a network namespace, which needs root: %w", err)
	}
	if err := h.Run("ip link set lo up"); err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

func (h *Host) serve(entered chan<- error) {
	runtime.LockOSThread() // Never unlocked, so the thread ends with this goroutine.
	if h.thread = unix.Gettid(); h.thread == os.Getpid() {
		// The main thread stands for the process in /proc and cannot end. Keep
		// it busy until another has taken the job.
		moved := make(chan error)
		go h.serve(moved)
		err := <-moved
		runtime.UnlockOSThread()
		entered <- err
		return
	}
	err := unix.Unshare(unix.CLONE_NEWNET)
	entered <- err
	for err == nil {
		select {
		case call := <-h.calls:
			call()
		case <-h.closed:
			return
		}
	}
}

// Close removes the host and kills the processes that are still on it.
func (h *Host) Close() { close(h.closed) }

// Do calls f inside the host. Sockets and processes that f makes stay there.
// Calls take turns, so f must not wait for long.
func (h *Host) Do(f func() error) error {
	result := make(chan error, 1)
	select {
	case h.calls <- func() { result <- f() }:
		return <-result
	case <-h.closed:
		return net.ErrClosed
	}
}

// Run runs commands on the host, in order. Each is split at spaces.
func (h *Host) Run(commands ...string) error {
	return h.Do(func() error {
		for _, command := range commands {
			words := strings.Fields(command)
			if output, err := exec.Command(words[0], words[1:]...).CombinedOutput(); err != nil {
				return fmt.Errorf("%s: %w: %s", command, err, output)
			}
		}
		return nil
	})
}

// Listen opens a TCP listener on the host.
func (h *Host) Listen(ctx context.Context, config net.ListenConfig, address string) (l net.Listener, err error) {
	err = h.Do(func() error {
		l, err = config.Listen(ctx, "tcp4", address)
		return err
	})
	return l, err
}

// Dial connects from the host to an IP address and port.
func (h *Host) Dial(ctx context.Context, dialer net.Dialer, address string) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = dialer.DialContext(ctx, "tcp4", address)
		return err
	})
	return conn, err
}

// Listening reports whether a TCP port is open on the host, without connecting.
func (h *Host) Listening(port int) bool {
	const noPeerAndListening = "00000000:0000 0A"
	for _, table := range []string{"tcp", "tcp6"} {
		sockets, _ := h.netFile(table) // A kernel without IPv6 has no tcp6.
		for line := range strings.Lines(sockets) {
			if strings.Contains(line, fmt.Sprintf(":%04X ", port)) && strings.Contains(line, noPeerAndListening) {
				return true
			}
		}
	}
	return false
}

func (h *Host) netFile(name string) (string, error) {
	data, err := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/net/%s", h.thread, name))
	return string(data), err
}
