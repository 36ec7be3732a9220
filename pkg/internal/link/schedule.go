package link

import "container/list"

const (
	// sparseBytes is how much a stream may send ahead of bulk data in one round trip. A write
	// within that, such as a keystroke, is called sparse.
	sparseBytes = 4 << 10
	// maxUrgent bounds the urgent frames in a batch. The last stream's frames may exceed it.
	maxUrgent = 16 << 10
)

// controlSet is the set of control frames that a stream has yet to send. Keeping
// flags instead of a queue of frames bounds it.
type controlSet uint8

const (
	dueOpen controlSet = 1 << iota
	dueConfirm
	dueCredit
	dueRelease
	dueStop
	dueEnd
	dueReset
)

func (st *Stream) queueControl(frames controlSet) {
	if st.mux.streams[st.id] == st {
		st.due |= frames
		st.mux.schedule(st)
	}
}

// sendable is how much of the current Write may go now.
func (st *Stream) sendable() int {
	if st.writeError() != nil {
		return 0
	}
	return min(len(st.pending), st.credit)
}

// schedule puts st in the queues where it belongs, keeping its place there.
func (m *mux) schedule(st *Stream) {
	hasData := st.sendable() > 0
	setQueued(&m.urgent, &st.urgentEntry, st, st.due != 0 || hasData && st.sparse)
	setQueued(&m.bulk, &st.bulkEntry, st, hasData && !st.sparse)
}

func setQueued(queue *list.List, entry **list.Element, st *Stream, belongs bool) {
	switch {
	case belongs && *entry == nil:
		*entry = queue.PushBack(st)
	case !belongs && *entry != nil:
		queue.Remove(*entry)
		*entry = nil
	}
}

func first(queue *list.List) *Stream {
	st, _ := queue.Front().Value.(*Stream)
	return st
}

// queueWrite makes p the stream's current Write. acked and end are the replay buffer's
// offsets, by which the stream's allowance of sparse bytes is renewed once per round trip.
func (st *Stream) queueWrite(p []byte, acked, end int64) {
	if acked > st.sparseSince {
		st.sparseUsed, st.sparseSince = 0, end
	}
	st.pending = p
	st.sparse = len(p) <= sparseBytes-st.sparseUsed && (st.buffer == nil || !st.buffer.full)
	if st.sparse {
		st.sparseUsed += len(p)
	}
	st.mux.schedule(st)
}

func (m *mux) hasUrgent() bool { return m.urgent.Len() > 0 || len(m.refusals) > 0 }

func (m *mux) hasBulk() bool { return m.bulk.Len() > 0 }

// fill appends the next frames to b: urgent ones, and then bulk data from one
// stream after another until b holds about quantum bytes. Small writes go ahead
// only if sparse is set; otherwise they queue as bulk data. Unless it is nil, urgent
// is shown each stream's urgent frames.
func (m *mux) fill(b []byte, quantum int, sparse bool, urgent func(duplicate)) []byte {
	start := m.sent - int64(len(b)) // of b, in the sequence
	for len(m.refusals) > 0 && len(b) < maxUrgent {
		b = appendData(b, kindReset, m.refusals[0].id, appendError(nil, m.refusals[0].why))
		m.refusals = m.refusals[1:]
	}
	for m.urgent.Len() > 0 && len(b) < maxUrgent {
		st, from := first(&m.urgent), len(b)
		b = st.appendControl(b)
		if st.sparse && sparse {
			b = st.appendPending(b, sparseBytes)
		}
		if len(b) > from {
			if urgent != nil {
				urgent(newDuplicate(start+int64(from), st.sentTo, b[from:]))
			}
			st.sentTo = start + int64(len(b))
		}
		st.sparse = false
		m.schedule(st)
		st.removeIfDone()
	}
	// A stream's open is urgent, and must precede its data.
	for m.urgent.Len() == 0 && m.hasBulk() && len(b) < quantum {
		st := first(&m.bulk)
		b = st.appendPending(b, quantum-len(b))
		st.sentTo = start + int64(len(b))
		m.bulk.MoveToBack(st.bulkEntry)
		m.schedule(st)
	}
	m.sent = start + int64(len(b))
	return b
}

func (st *Stream) appendControl(b []byte) []byte {
	due := st.due
	st.due = 0
	if due&dueOpen != 0 {
		b = appendData(b, kindOpen, st.id, appendTarget(nil, st.target))
	}
	if due&dueConfirm != 0 {
		b = appendNumbers(b, kindConfirm, st.id)
	}
	if due&dueReset != 0 {
		st.mux.remove(st)
		return appendData(b, kindReset, st.id, appendError(nil, st.err))
	}
	if due&dueCredit != 0 {
		b = appendNumbers(b, kindCredit, st.id, uint64(st.window.credit()))
	}
	if kept := st.idleCredit(); due&dueRelease != 0 && st.credit > kept {
		b = appendNumbers(b, kindRelease, st.id, uint64(st.credit-kept))
		st.credit, st.blocked = kept, false
	}
	if due&dueEnd != 0 {
		b = appendNumbers(b, kindEnd, st.id)
		st.sentEnd = true
	}
	if due&dueStop != 0 {
		b = appendNumbers(b, kindStop, st.id)
	}
	return b
}

func (st *Stream) appendPending(b []byte, limit int) []byte {
	n := min(st.sendable(), limit)
	if n == 0 {
		return b
	}
	k, data := st.takePending(n)
	return appendData(b, k, st.id, data)
}

// takePending spends credit on the next n bytes of the current Write.
func (st *Stream) takePending(n int) (k kind, data []byte) {
	data, st.pending, st.active = st.pending[:n], st.pending[n:], true
	if len(st.pending) == 0 {
		st.writable.Broadcast()
	}
	if st.credit -= n; st.credit == 0 || len(st.pending) == 0 {
		st.releaseReadAhead()
	}
	if st.credit == 0 {
		st.blocked = true
		return kindBlocked, data
	}
	return kindData, data
}

// takeWholeWrite is fill without the copy. If the next batch would be just one whole Write,
// and the link may keep that Write's buffer, it returns the buffer as a frame. Otherwise it returns nil.
func (m *mux) takeWholeWrite(quantum int) *chunk {
	if m.hasUrgent() || !m.hasBulk() {
		return nil
	}
	st := first(&m.bulk)
	c, n := st.buffer, len(st.pending)
	if c == nil || n != len(c.unread()) || n > min(quantum, st.credit) || n <= cap(c.data)/4 || n < quantum/2 && m.bulk.Len() > 1 {
		return nil
	}
	k, _ := st.takePending(n)
	var scratch [maxDataHeader]byte
	header := appendDataHeader(scratch[:0], k, st.id, n)
	c.read -= len(header)
	copy(c.unread(), header)
	m.sent += int64(len(c.unread()))
	st.buffer, st.sentTo = nil, m.sent
	m.schedule(st)
	return c
}

// removeIfDone forgets a closed stream once the peer has been told everything.
func (st *Stream) removeIfDone() {
	if st.closed && st.due == 0 {
		st.mux.remove(st)
	}
}
