package link

import (
	"net"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
)

// lingerTime is how long a connection that is no longer needed stays open for
// the peer to read its last frames and close first.
const lingerTime = 2 * time.Second

// tcpSocket is what the link needs of the socket.Socket beneath a connection.
// Tests put a simulated path in its place.
type tcpSocket interface {
	Exists() bool
	LimitUnsent(bytes int)
	Delivered() bool
	TCPInfo() socket.TCPInfo
	LimitRate(bytesPerSecond int)
	Congestion() string
	SetCongestion(name string)
}

// connection is what a session knows about one of its connections. readLoop is
// its only reader, and closes it on return; whoever set writing is its only writer.
type connection struct {
	conn       net.Conn
	wire       *wire // nil unless the caller used Wire
	tcp        tcpSocket
	firstRTT   time.Duration
	congestion string // what the socket came with

	// Owned by the reader.
	frames       frameReader
	partialSince time.Duration // when the frame being read began to arrive, or never

	// Owned by the writer.
	writeOffset int64 // where the peer takes the next sequenced frame to be
	unsentLimit int
	broken      error // the first failed write, which may have cut a frame short

	// Guarded by the session's lock.
	live       liveness
	writing    bool
	outbox     []byte // unsequenced frames to write
	readOffset int64  // of the next sequenced frame to arrive
	receivedAt time.Duration
	acked      int64
	ackDue     bool
	pulseDue   bool
	ackAt      time.Duration // when a delayed ack falls due, or never
	settings   tcpSettings
	invited    bool // the acceptor has allowed a second connection
	lingering  *time.Timer

	// These serve a hand-over; see transfer_pipe.go.
	pipe       net.Conn // to the new process
	nextWriter func()
	piped      bool // conn leads to the peer through the old process
	local      bool // conn ends at the old or the new process
}

func newConnection(conn net.Conn) *connection {
	c := &connection{conn: conn, tcp: socket.Socket{}, frames: frameReader{source: conn}, partialSince: never, ackAt: never}
	c.wire, _ = socket.As[*wire](conn)
	switch beneath := socket.Beneath(conn).(type) {
	case *net.TCPConn:
		_ = beneath.SetKeepAlive(false) // Heartbeats do its job.
		c.tcp = socket.Of(beneath)
	case tcpSocket:
		c.tcp = beneath
	}
	c.congestion = c.tcp.Congestion()
	return c
}

// configure tells TCP what has changed.
func (c *connection) configure(to tcpSettings) {
	if to.maxRate != c.settings.maxRate {
		c.tcp.LimitRate(to.maxRate)
	}
	switch {
	case to.slowStart == c.settings.slowStart || c.congestion != socket.BBR:
	case to.slowStart == 0:
		c.tcp.SetCongestion(socket.BBR)
	default:
		// BBR's window is too small for a queue that others have filled. Reno is open to every
		// process, and is in slow start again after BBR has just begun.
		for _, name := range []string{"reno", socket.BBR, "reno"} {
			c.tcp.SetCongestion(name)
		}
	}
	c.settings = to
}

func (c *connection) ackNow() { c.ackDue, c.ackAt = true, never }

// queue adds an empty frame to the outbox, unless the peer has long stopped reading.
func (c *connection) queue(k kind) {
	if len(c.outbox) < maxNoticeBytes {
		c.outbox = appendNumbers(c.outbox, k)
	}
}

func (c *connection) linger() { c.lingering = time.AfterFunc(lingerTime, c.close) }

// close closes the socket before its wrappers, so that TLS sends no closing alert.
// That can block, and would tell the other end that it has seen all the data.
func (c *connection) close() {
	_ = socket.Beneath(c.conn).Close()
	_ = c.conn.Close()
}

// abort also drops what the kernel would go on resending to a dead peer.
func (c *connection) abort() {
	socket.Reset(c.conn)
	_ = c.conn.Close()
}
