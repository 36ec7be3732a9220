package link

import (
	"container/list"
	"fmt"
	"math"
	"sync"
)

// maxRefusals bounds the resets that wait for a peer that opens streams without reading.
const maxRefusals = 4096

// mux is the state of all of a session's streams. Sequenced frames go in through
// receive and come out through fill; it knows nothing of connections or time.
// The session's lock guards it.
type mux struct {
	lock       sync.Locker
	budget     sessionBudget
	maxStreams int
	// firstCredit is what the peer gives each stream to start with.
	firstCredit int
	nextID      uint64 // odd on the dialing side, even on the other

	streams      map[uint64]*Stream
	unconfirmed  int  // streams opened here that await the peer's dial
	excessCredit bool // some stream may hold credit that it has no use for

	sent      int64     // the offset of the next frame that goes out
	urgent    list.List // of *Stream with a control frame or a small write to send
	bulk      list.List // of *Stream with data and credit, served round-robin
	refusals  []refusal
	readAhead readAhead
}

type refusal struct {
	id  uint64
	why *Error
}

// add registers a stream. The caller has taken its places in the budget, and remove gives them back.
func (m *mux) add(id uint64, target Target) *Stream {
	st := &Stream{
		mux: m, id: id, target: target, credit: m.firstCredit, window: newWindow(&m.budget),
		answered: make(chan struct{}),
	}
	st.readable.L, st.writable.L = m.lock, m.lock
	if m.streams == nil {
		m.streams = map[uint64]*Stream{}
	}
	m.streams[id] = st
	return st
}

func (m *mux) remove(st *Stream) {
	st.due = 0
	m.schedule(st)
	if m.streams[st.id] != st {
		return
	}
	m.budget.refundPlaces(m.places(st.id))
	if delete(m.streams, st.id); len(m.streams) == 0 {
		m.streams = nil
	}
}

// places is how many places a stream takes. That is more than one if it was opened by an older
// peer, which names no first window and may send smallWindow at once.
func (m *mux) places(id uint64) int {
	if size := m.budget.plan.PlaceSize; size > 0 && !m.openedHere(id) {
		return 1 + (m.budget.startSize-firstWindow+size-1)/size
	}
	return 1
}

func (m *mux) openedHere(id uint64) bool { return id%2 == m.nextID%2 }

func (m *mux) open(target Target) *Stream {
	st := m.add(m.nextID, target)
	m.nextID += 2
	m.unconfirmed++
	st.queueControl(dueOpen)
	st.sendEarlyCredit()
	return st
}

func tooManyStreams(limit int) *Error {
	return &Error{CodeLimit, fmt.Sprintf("the link already carries its limit of %d streams; close some or raise the limit", limit)}
}

// receive applies one sequenced frame and frees it. It returns the stream that
// the frame opened or brought data for; the caller serves it or wakes its reader.
// If deny is not nil, an open is refused with it.
func (m *mux) receive(fr frame, deny *Error) (*Stream, *Error) {
	defer func() { fr.payload.free() }()
	if fr.kind > kindReset {
		return nil, nil
	}
	f := fields{rest: fr.payload.unread()}
	id := f.number(math.MaxUint64)
	st := m.streams[id]
	switch {
	case f.bad:
	case fr.kind == kindOpen:
		if target := f.target(); !f.bad && st == nil && !m.openedHere(id) {
			return m.accept(id, target, deny)
		}
	case st == nil || st.err != nil:
		return nil, nil // The peer sent it before it had our reset or stop.
	case fr.kind != kindData && fr.kind != kindBlocked:
		if st.receiveControl(fr.kind, &f) && !f.bad {
			m.schedule(st)
			st.removeIfDone()
			return nil, nil
		}
	case st.closed || len(f.rest) == 0:
		return nil, nil
	case !st.gotEnd && st.window.receive(len(f.rest), fr.kind == kindBlocked):
		fr.payload.read = len(fr.payload.data) - len(f.rest)
		st.inbox.push(fr.payload)
		st.returnCredit()
		fr.payload = nil
		return st, nil
	}
	return nil, protocolError("frame %#x for stream %d is malformed or out of turn", byte(fr.kind), id)
}

func (m *mux) accept(id uint64, target Target, deny *Error) (*Stream, *Error) {
	if deny == nil && len(m.streams) >= m.maxStreams {
		deny = tooManyStreams(m.maxStreams)
	}
	if deny == nil {
		deny = m.budget.takePlaces(m.places(id))
	}
	if deny == nil {
		return m.add(id, target), nil
	}
	if len(m.refusals) >= maxRefusals {
		return nil, protocolError("it keeps opening streams without reading the refusals")
	}
	m.refusals = append(m.refusals, refusal{id, deny})
	return nil, nil
}

// receiveControl applies a frame other than open or data, and reports whether it was allowed.
func (st *Stream) receiveControl(k kind, f *fields) bool {
	switch k {
	case kindConfirm:
		if !st.mux.openedHere(st.id) {
			return false
		}
		st.answer(true)
	case kindCredit:
		n := f.count()
		if n > math.MaxInt32-st.credit {
			return false
		}
		st.credit += n
		st.mux.excessCredit = st.mux.excessCredit || st.credit > st.idleCredit()
		st.writable.Broadcast()
	case kindRelease:
		n := f.count()
		st.readable.Broadcast() // The window shrinks only once copyTo has flushed its socket.
		return st.closed || st.window.release(n)
	case kindEnd:
		st.gotEnd = true
		st.readable.Broadcast()
	case kindStop:
		if !st.gotStop {
			st.gotStop = true
			st.callOnStop()
			st.writable.Broadcast()
		}
	case kindReset:
		if why := f.reason(); !f.bad {
			st.fail(why)
			st.mux.remove(st)
		}
	}
	return true
}

// idleCredit is the credit that an idle stream keeps. Early credit stays, since the peer had
// plenty of memory when it gave that. Credit that the stream got by being blocked may be
// needed elsewhere.
func (st *Stream) idleCredit() int {
	if st.blocked {
		return st.mux.firstCredit
	}
	return max(smallWindow, st.mux.firstCredit)
}

// releaseIdleCredit gives back the credit of streams that have sent nothing since its last
// call, so that idle streams do not tie up the peer's budget.
func (m *mux) releaseIdleCredit() {
	m.excessCredit = false
	for _, st := range m.streams {
		if st.credit > st.idleCredit() && st.err == nil {
			if st.active || len(st.pending) > 0 {
				m.excessCredit = true
			} else {
				st.queueControl(dueRelease)
			}
		}
		st.active = false
	}
}

// failUnconfirmed ends the streams whose callers still wait for an answer.
func (m *mux) failUnconfirmed(why *Error) {
	for _, st := range m.streams {
		if m.openedHere(st.id) && !st.confirmed {
			st.reset(why)
		}
	}
}

// close ends every stream. One that needs nothing more from the peer can still
// be read to its end.
func (m *mux) close(why *Error) {
	for _, st := range m.streams {
		if !st.confirmed || !st.gotEnd || !st.sentEnd && !st.gotStop {
			st.fail(why)
		}
		m.remove(st)
	}
	m.refusals = nil
}
