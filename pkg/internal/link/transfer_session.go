package link

import (
	"maps"
	"slices"
	"time"

	"culvert.dev/culvert/pkg/internal/handover/channel"
)

// savedSession is followed by its unacknowledged batches, and then by its streams.
type savedSession struct {
	sessionKey
	PeerHello   []byte `json:"peerHello"`
	StartSize   int    `json:"startSize"`
	FirstCredit int    `json:"firstCredit"`
	NextID      uint64 `json:"nextID"`

	Received int64 `json:"received"`
	// Applied holds the ranges beyond Received that came as duplicates.
	Applied [][2]int64 `json:"applied,omitempty"`
	// Start is the offset of the first batch.
	Start   int64 `json:"start"`
	Acked   int64 `json:"acked"`
	Batches int   `json:"batches,omitempty"`
	Streams int   `json:"streams,omitempty"`

	// Connection comes with a pipe. Without it, the session is suspended.
	Connection *savedConnection `json:"connection,omitempty"`
	Lost       string           `json:"lost,omitempty"`
	Wait       time.Duration    `json:"wait,omitempty"`
	// Keeps comes with a pipe too, for the streams that are kept.
	Keeps bool `json:"keeps,omitempty"`
}

// savedStream is followed by the chunks of its inbox.
type savedStream struct {
	ID     uint64 `json:"id"`
	Target []byte `json:"target"`
	// A stream is Kept by the old process, Unserved so far, or else part of a join that has moved.
	Kept      bool `json:"kept,omitempty"`
	Unserved  bool `json:"unserved,omitempty"`
	Confirmed bool `json:"confirmed,omitempty"`
	SentEnd   bool `json:"sentEnd,omitempty"`
	GotEnd    bool `json:"gotEnd,omitempty"`
	GotStop   bool `json:"gotStop,omitempty"`

	SentTo  int64 `json:"sentTo"`
	Credit  int   `json:"credit"`
	Window  int   `json:"window"`
	Allowed int   `json:"allowed"`
	Chunks  int   `json:"chunks,omitempty"`
}

// Hold prepares the session for a hand-over. The streams that the peer opens from now on are
// not served in this process.
func (s *Session) Hold() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = true
}

func (s *Session) hasMoved() bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.handedOver
}

// Send moves a session to the new process. In this one it opens no more streams, makes no more
// callbacks, and is closed unless it keeps streams.
func (x *Sender) Send(s *Session) {
	s.mu.Lock()
	if s.state == Closed {
		s.mu.Unlock()
		channel.Write[*savedSession](x.Channel, nil)
		return
	}
	for s.mux.hasUrgent() { // So no stream has a control frame due.
		s.addBatch(s.now(), 0)
	}
	streams := slices.Collect(maps.Values(s.mux.streams))
	saved := s.save()
	saved.Keeps = slices.ContainsFunc(streams, (*Stream).kept)
	if s.conn != nil {
		saved.Connection = x.pipe(s.conn)
	}
	var local *connection
	if saved.Keeps {
		local = newConnection(Wire(x.Channel.WritePipe()))
	}
	channel.Write(x.Channel, &saved)
	for _, b := range s.unacked.batches {
		channel.Write(x.Channel, b.unread())
	}
	for _, st := range streams {
		st.send(x.Channel)
	}
	s.leave()
	s.mu.Unlock()
	if local == nil {
		s.Close(ErrHandedOver)
		return
	}
	s.attachLocal(local)
	x.local = append(x.local, s)
}

func (s *Session) save() savedSession {
	peer := s.peer
	peer.padding = 0
	saved := savedSession{
		sessionKey: sessionKey{s.id, s.dialer}, PeerHello: appendHello(nil, peer),
		StartSize: s.mux.budget.startSize, FirstCredit: s.mux.firstCredit, NextID: s.mux.nextID,
		Received: s.received, Start: s.unacked.end, Acked: s.unacked.acked, Batches: len(s.unacked.batches), Streams: len(s.mux.streams),
	}
	if saved.Batches > 0 {
		saved.Start = s.unacked.batches[0].start
	}
	for _, d := range s.duplicates {
		if d.frames == nil {
			saved.Applied = append(saved.Applied, [2]int64{d.start, d.end})
		}
	}
	if s.conn == nil {
		saved.Lost, saved.Wait = s.err.Message, s.expireAt-s.now()
	}
	return saved
}

// leave forgets the peer, and starts the sequence anew.
func (s *Session) leave() {
	s.dropSecond()
	s.unacked.acknowledge(s.unacked.end)
	s.handedOver, s.local, s.conn, s.state, s.err, s.expireAt = true, true, nil, Suspended, ErrHandedOver, never
	s.unacked, s.received, s.mux.sent, s.duplicates = replayBuffer{budget: s.config.Budget}, 0, 0, nil
}

func (st *Stream) kept() bool { return !st.moved && !st.unserved }

// send leaves a kept stream as it is, with its inbox.
func (st *Stream) send(to *channel.Channel) {
	saved := savedStream{
		ID: st.id, Target: appendTarget(nil, st.target), Kept: st.kept(), Unserved: st.unserved,
		Confirmed: st.confirmed, SentEnd: st.sentEnd, GotEnd: st.gotEnd, GotStop: st.gotStop,
		SentTo: st.sentTo, Credit: st.credit, Window: st.window.size, Allowed: st.window.allowed,
	}
	if saved.Kept {
		st.sentTo, st.sparseSince = 0, 0
		channel.Write(to, saved)
		return
	}
	for c := st.inbox.head; c != nil; c = c.next {
		saved.Chunks++
	}
	channel.Write(to, saved)
	for c := st.inbox.head; c != nil; c = c.next {
		channel.Write(to, c.unread())
	}
	st.fail(ErrHandedOver)
	st.mux.remove(st)
}

// Receive returns the session that Send was given, or nil if that had ended.
func (r *Receiver) Receive(cfg *Config) *Session {
	saved := channel.Read[*savedSession](r.Channel)
	if saved == nil {
		return nil
	}
	s := saved.restore(cfg.withDefaults())
	r.undo = append(r.undo, func() { s.Close(nil) })
	if saved.Connection != nil {
		r.startPiped(s, saved.Connection)
	} else {
		r.OnStart(s.tick)
	}
	var old *Session // the old process, in the peer's place
	if saved.Keeps {
		old = newLocal(!s.dialer, Config{Budget: s.config.Budget}, saved.FirstCredit, saved.StartSize)
		r.startLocal(old)
	}
	for i := 0; i < saved.Batches && r.Channel.Err() == nil; i++ {
		s.unacked.add(readChunk(r.Channel), 0)
	}
	s.mux.sent = s.unacked.end
	for i := 0; i < saved.Streams && r.Channel.Err() == nil; i++ {
		r.receiveStream(s, old)
	}
	return s
}

func (saved *savedSession) restore(config Config) *Session {
	s := newSession(saved.ID, saved.Dialer, config, hello{})
	s.peer = (&fields{rest: saved.PeerHello}).hello()
	s.mux.budget.startSize, s.mux.firstCredit, s.mux.nextID = saved.StartSize, saved.FirstCredit, saved.NextID
	s.received, s.unacked.acked, s.unacked.end = saved.Received, saved.Acked, saved.Start
	for _, applied := range saved.Applied {
		s.duplicates = append(s.duplicates, duplicate{start: applied[0], end: applied[1]})
	}
	s.err, s.expireAt = &Error{CodeLinkLost, saved.Lost}, saved.Wait
	return s
}

func readChunk(from *channel.Channel) *chunk {
	data := channel.Read[[]byte](from)
	c := newChunk(len(data))
	c.data = append(c.data, data...)
	return c
}

func (r *Receiver) receiveStream(s, old *Session) {
	saved := channel.Read[savedStream](r.Channel)
	var inbox chunkQueue
	var held int
	for i := 0; i < saved.Chunks && r.Channel.Err() == nil; i++ {
		c := readChunk(r.Channel)
		held += len(c.unread())
		inbox.push(c)
	}
	if r.Channel.Err() != nil {
		return
	}
	st := s.restoreStream(saved, inbox, held)
	switch {
	case saved.Unserved:
		s.handlers++
		r.tasks = append(r.tasks, func() { s.serve(st) })
	case saved.Kept:
		// It is the stream as the peer would see it, if nothing were on its way.
		caller, target := st, old.restoreStream(savedStream{
			ID: saved.ID, Confirmed: saved.Confirmed, SentEnd: saved.GotEnd, GotEnd: saved.SentEnd,
			Credit: saved.Allowed, Window: max(saved.Credit, old.mux.budget.startSize), Allowed: saved.Credit,
		}, chunkQueue{}, 0)
		if s.mux.openedHere(st.id) {
			caller, target = target, caller
		}
		r.tasks = append(r.tasks, func() { _, _, _ = Join(caller, target) }) // The old process reports the outcome.
	default:
		if r.moved == nil {
			r.moved = map[streamKey]*Stream{}
		}
		r.moved[streamKey{sessionKey{s.id, s.dialer}, st.id}] = st
	}
}

// restoreStream cannot refuse a stream, and so may exceed the budget.
func (s *Session) restoreStream(saved savedStream, inbox chunkQueue, held int) *Stream {
	m := &s.mux
	m.budget.taken.Add(int64(m.places(saved.ID)))
	st := m.add(saved.ID, (&fields{rest: saved.Target}).target())
	if m.openedHere(st.id) {
		m.unconfirmed++
	}
	if saved.Confirmed {
		st.answer(true)
	}
	st.session, st.inbox, st.sentTo, st.credit = s, inbox, saved.SentTo, saved.Credit
	st.ended, st.sentEnd, st.gotEnd, st.gotStop = saved.SentEnd, saved.SentEnd, saved.GotEnd, saved.GotStop
	m.excessCredit = m.excessCredit || st.credit > st.idleCredit()

	w := &st.window
	w.size, w.allowed, w.held, w.uncredited = saved.Window, saved.Allowed, held, saved.Window-saved.Allowed-held
	m.budget.held.Add(int64(w.growth()))
	m.budget.growth += w.growth()
	st.returnCredit()
	return st
}
