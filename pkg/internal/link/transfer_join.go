package link

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/socket"
)

// stopPatience is how long a copy may take to stop before its link is taken to be blocked.
const stopPatience = 500 * time.Millisecond

var errInterrupted = errors.New("the copy was stopped for a hand-over")

// Joins runs Joins that can move to a new process, each with a note of what it is for. One
// moves if both its sides are plain sockets or streams of held sessions. The zero value is ready.
type Joins[Note any] struct {
	// Budget is as in Budget.Join.
	Budget *Budget

	mu      sync.Mutex
	running map[*join]func() Note
}

// NoNote is the note of a join that needs none.
func NoNote() struct{} { return struct{}{} }

// Join is the function Join. If it has moved it returns ErrHandedOver, and closing the sides does nothing.
func (js *Joins[Note]) Join(note func() Note, caller, target io.ReadWriteCloser) (toTarget, toCaller int64, err error) {
	return js.run(note, newJoin(js.Budget, caller, target, [2]savedSide{}))
}

func (js *Joins[Note]) run(note func() Note, j *join) (toTarget, toCaller int64, err error) {
	js.mu.Lock()
	if js.running == nil {
		js.running = map[*join]func() Note{}
	}
	js.running[j] = note
	js.mu.Unlock()
	defer func() {
		js.mu.Lock()
		defer js.mu.Unlock()
		delete(js.running, j)
	}()
	return j.run()
}

// Len counts the joins that are running.
func (js *Joins[Note]) Len() int {
	js.mu.Lock()
	defer js.mu.Unlock()
	return len(js.running)
}

// savedJoin comes with a socket for each side that names no stream. One that is Void was reset as it stopped.
type savedJoin[Note any] struct {
	Note  Note         `json:"note"`
	Sides [2]savedSide `json:"sides"`
	Void  bool         `json:"void,omitempty"`
}

type savedSide struct {
	Session sessionKey `json:"session,omitzero"`
	Stream  uint64     `json:"stream,omitempty"`

	Socket      bool                 `json:"socket,omitempty"`
	Peeked      bool                 `json:"peeked,omitempty"`
	FirstBuffer socket.ReceiveBuffer `json:"firstBuffer,omitempty"`

	// Written counts the bytes that went to this side, and Owed were read for it besides.
	Written int64  `json:"written,omitempty"`
	Owed    []byte `json:"owed,omitempty"`
}

// Send stops the joins that can move, and sends them. Their sessions must follow.
func (js *Joins[Note]) Send(x *Sender) {
	js.mu.Lock()
	moving := maps.Clone(js.running)
	js.mu.Unlock()
	maps.DeleteFunc(moving, func(j *join, _ func() Note) bool { return !j.interrupt() })
	patient, cancel := context.WithTimeout(context.Background(), stopPatience)
	defer cancel()
	for j, note := range moving {
		if j.awaitStop(patient) {
			saved := savedJoin[Note]{Note: note()}
			saved.Sides, saved.Void = j.send(x.Channel)
			channel.Write(x.Channel, &saved)
		}
	}
	channel.Write[*savedJoin[Note]](x.Channel, nil)
}

// interrupt has both copiers stop where they are, if the join can move.
func (j *join) interrupt() bool {
	if !j.caller.movable() || !j.target.movable() {
		return false
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.ending {
		return false
	}
	j.stopped = make(chan struct{})
	j.reportStop()
	for _, s := range []*side{&j.caller, &j.target} {
		if conn, ok := s.ReadWriteCloser.(net.Conn); ok {
			_ = conn.SetDeadline(time.Unix(1, 0))
		} else {
			s.stream.locked(func() {
				s.stream.interrupted = true
				s.stream.mux.schedule(s.stream)
				s.stream.readable.Broadcast()
				s.stream.writable.Broadcast()
			})
		}
	}
	return true
}

func (st *Stream) locked(do func()) {
	st.session.mu.Lock()
	defer st.session.unlock()
	do()
}

func (s *side) movable() (can bool) {
	if s.stream == nil {
		return s.direct
	}
	s.stream.locked(func() { can = s.stream.session.held && !s.stream.session.local })
	return can
}

// interruption reports whether err is what interrupt makes a stream or a socket return.
func interruption(err error) bool {
	return errors.Is(err, errInterrupted) || errors.Is(err, os.ErrDeadlineExceeded)
}

// reportStop wakes awaitStop once no copier copies, or the join ends by itself. It needs the lock.
func (j *join) reportStop() {
	if j.stopped != nil && (j.copying == 0 || j.ending) && !j.reported {
		j.reported = true
		close(j.stopped)
	}
}

// awaitStop reports whether the join has stopped with both sides open. The caller must then end it.
func (j *join) awaitStop(patient context.Context) bool {
	select {
	case <-j.stopped:
	case <-patient.Done():
		// A copier may be writing to its link's connection, which only closing that interrupts.
		for _, st := range []*Stream{j.caller.stream, j.target.stream} {
			if st != nil {
				st.locked(func() {
					if st.writing && st.session.conn != nil {
						st.session.suspend("it took no data during a hand-over")
					}
				})
			}
		}
		<-j.stopped
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	open := !j.ending
	j.ending = true
	return open
}

// send ends a stopped join in this process.
func (j *join) send(to *channel.Channel) (sides [2]savedSide, void bool) {
	defer close(j.over)
	j.err = ErrHandedOver
	for i, c := range []*copier{&j.toCaller, &j.toTarget} {
		var err error
		if sides[i], err = c.saveDestination(to); err != nil {
			j.err, void = err, true
		}
	}
	for i, st := range []*Stream{j.caller.stream, j.target.stream} {
		if st != nil && void {
			st.Reset(&Error{CodeAborted, j.err.Error()})
		} else if st != nil {
			st.locked(func() { st.moved, sides[i].Owed = true, append(sides[i].Owed, st.unsent...) })
		}
	}
	return sides, void
}

// saveDestination closes a socket without a word to its peer, since the new process has it too.
func (c *copier) saveDestination(to *channel.Channel) (savedSide, error) {
	saved := savedSide{Written: c.copied.Load(), Owed: c.owed}
	conn, ok := c.to.ReadWriteCloser.(net.Conn)
	if !ok {
		s := c.to.stream.session
		saved.Session, saved.Stream = sessionKey{s.id, s.dialer}, c.to.stream.id
		return saved, nil
	}
	beneath, _ := socket.Beneath(conn).(syscall.Conn) // It is direct.
	err := to.WriteSocket(beneath)
	saved.Socket, saved.Peeked, saved.FirstBuffer = err == nil, socket.Peeked(conn), c.to.receiveBuffer.initial
	_ = socket.Beneath(conn).Close()

	// The kernel tells of a reset only once, and the new process would read an end of file.
	c.writing.Lock()
	defer c.writing.Unlock()
	if !closedByPeer(c.writeErr) && !interruption(c.writeErr) {
		err = cmp.Or(err, c.writeErr)
	}
	return saved, err
}

// Inherited is a join that has come from the old process. Its owner must Resume or Abort it.
type Inherited[Note any] struct {
	Note           Note
	Caller, Target io.ReadWriteCloser

	saved [2]savedSide
}

// Abort resets both sides, unless they are closed or have moved on.
func (in Inherited[Note]) Abort() {
	for _, each := range []io.ReadWriteCloser{in.Caller, in.Target} {
		if each != nil {
			(&side{ReadWriteCloser: each}).abort(&Error{CodeAborted, "the new process could not go on with the stream"})
		}
	}
}

// Receive reads what Send wrote. Once the receiver has started, it calls resume for each join, on a goroutine of its own.
func (js *Joins[Note]) Receive(r *Receiver, resume func(Inherited[Note])) {
	for saved := channel.Read[*savedJoin[Note]](r.Channel); saved != nil; saved = channel.Read[*savedJoin[Note]](r.Channel) {
		var sides [2]io.ReadWriteCloser
		for i, side := range saved.Sides {
			if side.Socket {
				sides[i] = socket.Inherit(r.Channel.ReadConn(), side.Peeked)
			}
		}
		abort := func() { Inherited[Note]{Caller: sides[0], Target: sides[1]}.Abort() }
		r.undo = append(r.undo, abort)
		r.tasks = append(r.tasks, func() {
			for i, side := range saved.Sides {
				if st := r.moved[streamKey{side.Session, side.Stream}]; st != nil {
					sides[i] = st
				}
			}
			if saved.Void || sides[0] == nil || sides[1] == nil {
				abort()
				return
			}
			resume(Inherited[Note]{saved.Note, sides[0], sides[1], saved.Sides})
		})
	}
}

// Resume goes on as Join would. Its counts include the bytes of the old process.
func (js *Joins[Note]) Resume(note func() Note, in Inherited[Note]) (toTarget, toCaller int64, err error) {
	return js.run(note, newJoin(js.Budget, in.Caller, in.Target, in.saved))
}
