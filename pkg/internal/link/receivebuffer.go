package link

import (
	"sync"
	"sync/atomic"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
)

const (
	// A receive buffer grows to these sizes: at the start, once it is busy, and at most.
	earlyReceiveBuffer = 32 << 10
	busyReceiveBuffer  = 64 << 10
	maxReceiveBuffer   = 256 << 10
	// answerWait bounds how long a write waits for the rest of the peer's answer.
	answerWait = 20 * time.Millisecond
)

// receiveBuffer manages the kernel's receive buffer of a joined socket. One that started small
// grows from the budget. It cannot shrink, so it stays charged until the join ends.
type receiveBuffer struct {
	socket  socket.Socket
	initial socket.ReceiveBuffer
	// peerHasMore is set while the peer may have written more than has arrived.
	peerHasMore atomic.Bool

	mu              sync.Mutex
	size            socket.ReceiveBuffer
	readSinceGrowth int
	charged         int
}

func (r *receiveBuffer) init(s socket.Socket) {
	r.socket, r.initial = s, s.ReceiveBuffer()
	r.size = r.initial
}

// inherit charges what the buffer grew by in another process, from its first size there.
func (r *receiveBuffer) inherit(budget *Budget, first socket.ReceiveBuffer) {
	if first > 0 && first < r.size {
		r.initial, r.charged = first, int(r.size-first)
		budget.held.Add(int64(r.charged))
	}
}

// growable needs the lock.
func (r *receiveBuffer) growable() bool {
	return r.initial > 0 && r.initial <= socket.Remote && r.size < maxReceiveBuffer
}

// grow needs the lock.
func (r *receiveBuffer) grow(budget *Budget, p purpose, size socket.ReceiveBuffer) bool {
	more := int(size - r.size)
	if !budget.take(p, more) {
		return false
	}
	r.size, r.readSinceGrowth, r.charged = size, 0, r.charged+more
	r.socket.GrowReceiveBuffer(size)
	return true
}

// fullRead is the size from which a read has probably taken all that the buffer could hold, or
// zero if the buffer cannot grow.
func (r *receiveBuffer) fullRead() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.growable() {
		return 0
	}
	return int(r.size) / 4
}

// growEarly grows the buffer before the peer has written, if memory is plentiful. TCP cuts
// what is written into packets of half the largest window that it has seen, so a large answer
// would otherwise come in thousands of tiny ones.
func (r *receiveBuffer) growEarly(budget *Budget) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.growable() && r.size < earlyReceiveBuffer {
		r.grow(budget, forEarlyGrowth, earlyReceiveBuffer)
	}
}

// recordRead grows the buffer after four times its size has been read. Growing in steps shares
// the memory evenly among sockets that are busy together.
func (r *receiveBuffer) recordRead(budget *Budget, n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch r.readSinceGrowth += n; {
	case !r.growable() || r.readSinceGrowth <= 4*int(r.size) || budget.underLoad():
	case r.size < busyReceiveBuffer:
		r.grow(budget, forReceiveBuffer, busyReceiveBuffer)
	default:
		r.grow(budget, forLargeReceiveBuffer, 2*r.size)
	}
}

// answerAtRisk reports whether a write could destroy an answer that a larger buffer can save.
// A peer that has written its answer and closed meets a write with a reset, and drops what it
// has not sent.
func (r *receiveBuffer) answerAtRisk(budget *Budget) bool {
	return r.peerHasMore.Load() && r.fullRead() > 0 && !budget.underLoad() && budget.available(forReceiveBuffer) >= maxReceiveBuffer
}

// receiveAnswer makes room for such an answer, and gives it a moment to arrive.
func (r *receiveBuffer) receiveAnswer(budget *Budget) error {
	r.mu.Lock()
	grown := r.growable() && r.grow(budget, forReceiveBuffer, maxReceiveBuffer)
	r.mu.Unlock()
	for end := time.Now().Add(answerWait); grown && r.peerHasMore.Load() && time.Now().Before(end); time.Sleep(time.Millisecond) {
		if ended, err := r.socket.AdvertiseWindow(); ended || err != nil {
			return err
		}
	}
	return nil
}

// close stops all growth, and returns what to refund to the budget.
func (r *receiveBuffer) close() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.size = maxReceiveBuffer
	return r.charged
}
