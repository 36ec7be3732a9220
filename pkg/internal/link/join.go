package link

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"culvert.dev/culvert/pkg/internal/socket"
)

// Join copies between caller and target, in both directions, until both have
// ended, and closes them. It returns the bytes copied each way and the first error.
//
// An end of file becomes CloseWrite on the other side, or Close if that has no
// such method. A failure aborts both sides, with Reset for a Stream and a TCP
// reset for a socket, so that neither takes it for a clean end. So does the death
// of this process. Join notices that a side was reset even while it waits for the
// other. Closing a side must end the calls that are blocked on it.
//
// A side with a Finish method is closed with that after a clean end.
// If a net.Conn has a SyscallConn method, Join may use that socket directly.
// Buffers come from the budget of a side that is a Stream. If both are, the caller is
// confirmed once the target is.
func Join(caller, target io.ReadWriteCloser) (toTarget, toCaller int64, err error) {
	return (*Budget)(nil).Join(caller, target)
}

// Join is the function Join, with buffers from b if neither side is a Stream.
// A nil b is the default, as in a Config.
func (b *Budget) Join(caller, target io.ReadWriteCloser) (toTarget, toCaller int64, err error) {
	return newJoin(b, caller, target, [2]savedSide{}).run()
}

func (j *join) run() (toTarget, toCaller int64, err error) {
	// An idle stream costs mostly goroutine stacks, so one direction runs on this goroutine.
	// Prefer the one that reads a Stream, since it needs less stack.
	here, there := &j.toTarget, &j.toCaller
	if j.toCaller.from.stream != nil {
		here, there = there, here
	}
	go there.run()
	here.run()
	return j.toTarget.copied.Load(), j.toCaller.copied.Load(), j.err
}

// side is one of the two things that are joined.
type side struct {
	io.ReadWriteCloser
	stream        *Stream       // if it is one
	socket        socket.Socket // beneath it, if it is a connection
	direct        bool          // no wrapper changes the bytes, so the socket can be read and written itself
	receiveBuffer receiveBuffer
}

func (s *side) init(of io.ReadWriteCloser) {
	s.ReadWriteCloser = of
	switch of := of.(type) {
	case *Stream:
		s.stream = of
	case net.Conn:
		socket.ResetOnClose(of)
		s.socket = socket.Direct(of)
		if s.direct = s.socket.Exists(); !s.direct {
			s.socket = socket.Of(of)
		}
		s.receiveBuffer.init(s.socket)
	}
}

func (s *side) closeWrite() error {
	if half, ok := s.ReadWriteCloser.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return s.Close()
}

func (s *side) finish() {
	switch of := s.ReadWriteCloser.(type) {
	case interface{ Finish() }:
		of.Finish()
	case net.Conn:
		_ = socket.Finish(of)
	default:
		_ = of.Close()
	}
}

func (s *side) abort(why *Error) {
	switch of := s.ReadWriteCloser.(type) {
	case interface{ Reset(*Error) }:
		of.Reset(why)
	case net.Conn:
		socket.Reset(of)
		_ = of.Close() // A wrapper may hold more than the socket.
	default:
		_ = of.Close()
	}
}

// join is the state of one Join. Whoever ends it closes both sides, which ends
// both copiers.
type join struct {
	budget             *Budget
	caller, target     side
	toTarget, toCaller copier
	callerGone         atomic.Bool // the caller reads no more

	mu     sync.Mutex
	ending bool
	err    error
	over   chan struct{} // closed once both sides are

	// These serve a hand-over; see transfer_join.go.
	copying  int           // copiers that may still move bytes
	stopped  chan struct{} // nil until it is interrupted
	reported bool
}

// newJoin goes on from saved, which is zero unless the join comes from another process.
func newJoin(budget *Budget, caller, target io.ReadWriteCloser, saved [2]savedSide) *join {
	j := &join{budget: cmp.Or(budget, NewBudget(defaultBudget)), over: make(chan struct{}), copying: 2}
	j.caller.init(caller)
	j.target.init(target)
	j.toTarget.init(j, &j.caller, &j.target, &j.toCaller)
	j.toCaller.init(j, &j.target, &j.caller, &j.toTarget)
	for _, c := range []*copier{&j.toTarget, &j.toCaller} {
		if c.to.stream != nil {
			j.budget = c.to.stream.mux.budget.Budget
		}
	}
	for i, c := range []*copier{&j.toCaller, &j.toTarget} {
		c.owed = saved[i].Owed
		c.copied.Store(saved[i].Written)
		c.to.receiveBuffer.inherit(j.budget, saved[i].FirstBuffer)
		c.to.receiveBuffer.growEarly(j.budget)
		if c.to.stream != nil {
			c.to.stream.setOnStop(c.stopped)
		}
	}
	if near, far := j.caller.stream, j.target.stream; near != nil && far != nil {
		go func() {
			if far.Confirmed(context.Background()) == nil { // The join's end ends the wait.
				near.Confirm()
			}
		}()
	}
	return j
}

// copied records that a copier moves no more bytes.
func (j *join) copied() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.copying--
	j.reportStop()
}

// done records that c has nothing more to deliver. After both, it closes the sides.
func (j *join) done(c *copier) {
	j.mu.Lock()
	c.done = true
	last := c.opposite.done && !j.ending
	j.ending = j.ending || last
	j.reportStop()
	j.mu.Unlock()
	if !last {
		return
	}
	// Close a stream first: finishing a socket may have to wait for its peer.
	first, second := &j.target, &j.caller
	if second.stream != nil {
		first, second = second, first
	}
	first.finish()
	second.finish()
	close(j.over)
}

func (j *join) fail(err error) {
	j.mu.Lock()
	if j.ending || j.stopped != nil && interruption(err) {
		j.mu.Unlock()
		return
	}
	j.ending = true
	j.reportStop()
	j.mu.Unlock()
	why, ok := errors.AsType[*Error](err)
	if !ok {
		why = &Error{CodeAborted, err.Error()}
	}
	j.err = err
	j.caller.abort(why)
	j.target.abort(why)
	close(j.over)
}
