package link

import "time"

// savedConnection is what the new process needs to go on with a connection's frames.
type savedConnection struct {
	ReadOffset int64         `json:"readOffset"`
	Outbox     []byte        `json:"outbox,omitempty"`
	Heartbeat  time.Duration `json:"heartbeat"`
}

// Piped reports whether the session's connection still passes through the process that handed it over.
func (s *Session) Piped() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn != nil && s.conn.piped
}

// pipe has c's further frames go to the new process, and that one's to c. It needs the session's lock.
func (x *Sender) pipe(c *connection) *savedConnection {
	saved := &savedConnection{c.readOffset, c.outbox, c.live.heartbeat}
	c.outbox, c.pipe = nil, x.nextPipe()
	c.configure(tcpSettings{}) // The pacer that set them is gone.
	x.pipes = append(x.pipes, c)
	x.piped.Add(1)
	c.nextWriter = func() {
		defer x.piped.Add(-1)
		c.copyFromPipe()
	}
	if !c.writing {
		go c.nextWriter()
	}
	return saved
}

// copyToPipe passes on a frame, and frees it.
func (c *connection) copyToPipe(fr frame) {
	defer fr.payload.free()
	whole := newChunk(fr.size)
	defer whole.free()
	_, _ = c.pipe.Write(appendFrame(whole.data, fr.kind, fr.payload.unread())) // copyFromPipe meets the same error.
}

// copyFromPipe closes the connection when the pipe ends. The reader does the reverse.
func (c *connection) copyFromPipe() {
	defer c.pipe.Close()
	defer c.close()
	for buffer := make([]byte, 256); ; { // Most links are idle.
		n, err := c.pipe.Read(buffer)
		if n > 0 && c.write(nil, buffer[:n]) != nil || err != nil {
			return
		}
		if n == len(buffer) && n < largeFrame {
			buffer = make([]byte, 4*n)
		}
	}
}

// startPiped has the session go on as after a resumption: it sends again whatever is
// unacknowledged, and the peer skips what it has.
func (r *Receiver) startPiped(s *Session, saved *savedConnection) {
	c := newConnection(r.nextPipe())
	c.piped, c.readOffset, c.writeOffset, c.outbox = true, saved.ReadOffset, -1, saved.Outbox
	c.live = liveness{dialer: s.dialer, heartbeat: saved.Heartbeat}
	r.undo = append(r.undo, c.close)
	r.OnStart(func() {
		peer := s.peer
		peer.received = s.unacked.acked
		_, _ = s.attach(c, peer, nil) // It fails only if the session is closed.
	})
}
