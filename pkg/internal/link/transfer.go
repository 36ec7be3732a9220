package link

import (
	"sync/atomic"
	"time"

	"culvert.dev/culvert/pkg/internal/handover/channel"
)

// A session can move to another process on the same host, while its peer notices nothing:
//
//   - Hold keeps the streams that the peer opens from now on for the new process.
//   - Joins.Send stops the copies, and sends their sockets (transfer_join.go).
//   - Sender.Send sends each session's state (transfer_session.go).
//   - TLS cannot move, so the old process passes a connection's frames through a pipe until
//     the session has been resumed on a new one (transfer_pipe.go, transfer_carrier.go).
//   - A stream that the old process still uses is kept: the old session becomes one with the
//     new process, which joins each of its streams to the real one.

// ErrHandedOver is what a session, or a Join, that has moved to another process says in this one.
var ErrHandedOver = &Error{CodeShutdown, "the link has moved to a new process"}

// localHeartbeat is that of a session between two processes of one host.
const localHeartbeat = time.Second

// Sender is the old process's side of a hand-over.
type Sender struct {
	Channel *channel.Channel

	local   []*Session // with the new process
	carrier *carrier
	pipes   []*connection
	piped   atomic.Int64
}

// Left returns how many connections and streams still pass through this process.
func (s *Sender) Left() (connections, streams int) {
	for _, session := range s.local {
		streams += session.Streams()
	}
	return int(s.piped.Load()), streams
}

// Close resets those streams. The connections' sessions wait to be resumed.
func (s *Sender) Close() {
	for _, session := range s.local {
		session.Close(&Error{CodeShutdown, "the process that carried the stream was replaced, and has stopped"})
	}
	for _, c := range s.pipes {
		c.abort()
	}
	if s.carrier != nil {
		s.carrier.session.Close(&Error{CodeShutdown, "the process that carried the connection was replaced, and has stopped"})
	}
}

// SendLocal returns a new session with the new process, which calls ReceiveLocal.
func (s *Sender) SendLocal(config Config) *Session {
	conn := s.Channel.WritePipe()
	channel.Write(s.Channel, struct{}{})
	session := newLocal(true, config, firstWindow, firstWindow)
	session.attachLocal(newConnection(Wire(conn)))
	s.local = append(s.local, session)
	return session
}

// Receiver is the new process's side. Nothing that it has read runs before Start.
type Receiver struct {
	Channel *channel.Channel

	carrier     *carrier
	moved       map[streamKey]*Stream
	start, undo []func()
	tasks       []func() // each gets a goroutine once all has started
}

type streamKey struct {
	session sessionKey
	id      uint64
}

type sessionKey struct {
	ID     string `json:"id"`
	Dialer bool   `json:"dialer,omitempty"`
}

// OnStart has Start call do, after what was read before it has started.
func (r *Receiver) OnStart(do func()) { r.start = append(r.start, do) }

// Start runs all that was read or, if the channel has failed, resets all of it.
func (r *Receiver) Start() error {
	steps := r.start
	if r.Channel.Err() != nil {
		steps = r.undo
	}
	for _, step := range steps {
		step()
	}
	if r.Channel.Err() == nil {
		for _, task := range r.tasks {
			go task()
		}
	}
	r.start, r.undo, r.tasks, r.carrier = nil, nil, nil, nil
	return r.Channel.Err()
}

// ReceiveLocal is the other end of SendLocal.
func (r *Receiver) ReceiveLocal(config Config) {
	channel.Read[struct{}](r.Channel)
	r.startLocal(newLocal(false, config, firstWindow, firstWindow))
}

func (r *Receiver) startLocal(session *Session) {
	c := newConnection(Wire(r.Channel.ReadConn()))
	r.undo = append(r.undo, c.close, func() { session.Close(nil) })
	r.tasks = append(r.tasks, func() { session.attachLocal(c) }) // Its streams need all the rest.
}

// newLocal returns a session that needs no handshake, and that nobody resumes.
func newLocal(dialer bool, config Config, startSize, firstCredit int) *Session {
	config = config.withDefaults()
	s := newSession("", dialer, config, hello{})
	s.local, s.peer.maxStreams = true, config.MaxStreams
	s.mux.budget.startSize, s.mux.firstCredit = startSize, firstCredit
	return s
}

func (s *Session) attachLocal(c *connection) {
	c.local, c.live = true, liveness{dialer: s.dialer, heartbeat: localHeartbeat}
	_, _ = s.attach(c, hello{maxStreams: s.config.MaxStreams}, nil) // It fails only if the session is closed.
}
