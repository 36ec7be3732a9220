package link

import (
	"errors"
	"net"
	"time"
)

// carrier is one session between the two processes, whose streams are the pipes. A socket pair
// for each would double the open files of a server with a large fleet. Both processes
// make the pipes in the same order, so none needs to be opened.
type carrier struct {
	session *Session
	lastID  uint64
}

// carrierSpare lets a few busy links go fast.
const carrierSpare = 4 << 20

func newCarrier(old bool) *carrier {
	return &carrier{session: newLocal(old, Config{Budget: NewBudget(carrierSpare)}, smallWindow, smallWindow)}
}

// attach does not limit the other process's silence: the new one reads nothing until it
// has all the state, and each pipe's session keeps its own watch.
func (c *carrier) attach(conn *connection) {
	conn.local, conn.live = true, liveness{endless: true}
	_, _ = c.session.attach(conn, hello{}, nil) // It fails only if the session is closed.
}

func (c *carrier) nextPipe() net.Conn {
	c.session.mu.Lock()
	defer c.session.unlock()
	c.lastID++
	st := c.session.restoreStream(savedStream{ID: c.lastID, Confirmed: true, Credit: smallWindow, Window: smallWindow, Allowed: smallWindow}, chunkQueue{}, 0)
	if c.session.state == Closed {
		st.fail(c.session.err)
	}
	return streamConn{st}
}

func (x *Sender) nextPipe() net.Conn {
	if x.carrier == nil {
		x.carrier = newCarrier(true)
		x.carrier.attach(newConnection(Wire(x.Channel.WritePipe())))
	}
	return x.carrier.nextPipe()
}

func (r *Receiver) nextPipe() net.Conn {
	if r.carrier == nil {
		r.carrier = newCarrier(false)
		carrier, conn := r.carrier, newConnection(Wire(r.Channel.ReadConn()))
		r.undo = append(r.undo, conn.close, func() { carrier.session.Close(nil) })
		r.OnStart(func() { carrier.attach(conn) })
	}
	return r.carrier.nextPipe()
}

// streamConn is a stream as a connection. The link sets no deadlines and asks for no addresses.
type streamConn struct{ *Stream }

func (streamConn) LocalAddr() net.Addr              { return &net.UnixAddr{} }
func (streamConn) RemoteAddr() net.Addr             { return &net.UnixAddr{} }
func (streamConn) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (streamConn) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (streamConn) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }
