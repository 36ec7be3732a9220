// Package channel passes values and open sockets from one process to another, over a Unix socket.
//
// Values are lines of JSON. A socket is written before the value that mentions it, and sockets
// are read in the order in which they were written. After the first failure every call does
// nothing, so callers check Err once, at the end.
package channel

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Linux takes 253 descriptors in one message.
	maxSockets, flushSockets = 253, 200
	flushBytes               = 64 << 10
	// patience is how long the other process may make no progress.
	patience = 5 * time.Second
)

// Channel is for one goroutine at a time, except for Interrupt and for Await beside writes.
type Channel struct {
	conn *net.UnixConn
	err  error

	out        bytes.Buffer
	outSockets []int

	in        *json.Decoder
	inSockets []int
	control   []byte
	patient   bool // a read may wait for ever
}

// New takes conn over.
func New(conn *net.UnixConn) *Channel {
	c := &Channel{conn: conn, control: make([]byte, unix.CmsgSpace(4*maxSockets))}
	c.in = json.NewDecoder(reader{c})
	return c
}

// Err returns the first failure.
func (c *Channel) Err() error { return c.err }

// Fail records a failure, unless err is nil or there was one before.
func (c *Channel) Fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

// Interrupt ends the calls that are blocked, and fails those that follow.
func (c *Channel) Interrupt() { _ = c.conn.Close() }

// Close also closes the sockets that were not passed on, or not read.
func (c *Channel) Close() {
	c.Interrupt()
	closeAll(c.outSockets)
	closeAll(c.inSockets)
	c.outSockets, c.inSockets = nil, nil
}

func closeAll(descriptors []int) {
	for _, fd := range descriptors {
		_ = unix.Close(fd)
	}
}

// Write sends a value, at the latest with the next Flush.
func Write[T any](c *Channel, value T) {
	if c.Fail(json.NewEncoder(&c.out).Encode(value)); c.out.Len() >= flushBytes || len(c.outSockets) >= flushSockets {
		_ = c.Flush()
	}
}

// WriteSocket sends a socket, which stays open here too. It fails only if that is closed
// already, or this process is out of descriptors, and the channel then goes on without it.
func (c *Channel) WriteSocket(socket syscall.Conn) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	// An os.File would put the socket in blocking mode, for both processes.
	var copied int
	var copyErr error
	if err := errors.Join(raw.Control(func(fd uintptr) { copied, copyErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }), copyErr); err != nil {
		return err
	}
	c.outSockets = append(c.outSockets, copied)
	return nil
}

// WritePipe sends one end of a new connection, and returns the other. On failure that is closed.
func (c *Channel) WritePipe() net.Conn {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return c.broken(os.NewSyscallError("socketpair", err))
	}
	c.outSockets = append(c.outSockets, ends[1])
	return c.connOf(os.NewFile(uintptr(ends[0]), "pipe"))
}

// Flush sends what has been written, and returns Err.
func (c *Channel) Flush() error {
	data, rights := c.out.Bytes(), []byte(nil)
	if len(c.outSockets) > 0 {
		rights = unix.UnixRights(c.outSockets...)
	}
	for len(data) > 0 && c.err == nil {
		_ = c.conn.SetWriteDeadline(time.Now().Add(patience))
		n, _, err := c.conn.WriteMsgUnix(data, rights, nil)
		c.Fail(err)
		data, rights = data[max(n, 0):], nil
	}
	closeAll(c.outSockets)
	c.outSockets = nil
	c.out.Reset()
	return c.err
}

// Read returns the next value, or zero after a failure.
func Read[T any](c *Channel) (value T) {
	if c.err == nil {
		c.Fail(c.in.Decode(&value))
	}
	if c.err != nil {
		var none T
		return none
	}
	return value
}

// Await is Read without a time limit. It returns its error, and leaves Err as it is.
func Await[T any](c *Channel) (value T, err error) {
	c.patient = true
	defer func() { c.patient = false }()
	err = c.in.Decode(&value)
	return value, err
}

// ReadFile returns the next socket, or nil after a failure.
func (c *Channel) ReadFile() *os.File {
	if len(c.inSockets) == 0 {
		c.Fail(errors.New("a socket is missing"))
		return nil
	}
	fd := c.inSockets[0]
	c.inSockets = c.inSockets[1:]
	return os.NewFile(uintptr(fd), "inherited socket")
}

// ReadConn returns the next socket as a connection. On failure that is closed.
func (c *Channel) ReadConn() net.Conn {
	file := c.ReadFile()
	if file == nil {
		return c.broken(nil)
	}
	return c.connOf(file)
}

func (c *Channel) connOf(file *os.File) net.Conn {
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return c.broken(err)
	}
	return conn
}

func (c *Channel) broken(cause error) net.Conn {
	c.Fail(cause)
	near, far := net.Pipe()
	_ = far.Close()
	return near
}

// reader keeps the sockets that come with the bytes.
type reader struct{ *Channel }

func (r reader) Read(p []byte) (int, error) {
	deadline := time.Now().Add(patience)
	if r.patient {
		deadline = time.Time{}
	}
	_ = r.conn.SetReadDeadline(deadline)
	n, size, flags, _, err := r.conn.ReadMsgUnix(p, r.control)
	if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) {
		return 0, errors.New("the other process has gone")
	} else if err != nil {
		return 0, err
	}
	messages, err := unix.ParseSocketControlMessage(r.control[:size])
	for _, message := range messages {
		sockets, _ := unix.ParseUnixRights(&message) // No other kind was asked for.
		r.inSockets = append(r.inSockets, sockets...)
	}
	if flags&unix.MSG_CTRUNC != 0 {
		return 0, fmt.Errorf("sockets were lost on the way; raise the limit on open files: %w", unix.EMFILE)
	}
	return n, err
}
