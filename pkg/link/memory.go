package link

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// Budget bounds the memory that the sessions of one process use to go fast:
// receive windows above the initial 64 KiB, large copy buffers, and bytes kept
// for replay. When it runs out, streams slow down but never stop.
type Budget struct {
	left atomic.Int64
}

// NewBudget returns a budget of that many bytes.
func NewBudget(bytes int) *Budget {
	b := &Budget{}
	b.left.Store(int64(bytes))
	return b
}

func (b *Budget) free() int { return int(b.left.Load()) }

// charge takes n bytes even if that overdraws the budget.
func (b *Budget) charge(n int) { b.left.Add(-int64(n)) }

func (b *Budget) refund(n int) { b.left.Add(int64(n)) }

// share grants up to want bytes to someone who already holds some, such that
// nobody holds more than is left for everyone else.
func (b *Budget) share(want, held int) int {
	for {
		left := b.left.Load()
		n := max(0, min(int64(want), (left-int64(held))/2))
		if b.left.CompareAndSwap(left, left-n) {
			return int(n)
		}
	}
}

const (
	minChunkBits = 8
	maxChunkBits = 18
)

// chunkPools has one pool for each power of two. It is shared by all sessions,
// so that an idle one holds nothing.
var chunkPools [maxChunkBits - minChunkBits + 1]sync.Pool

// chunk is a pooled buffer with one owner at a time.
type chunk struct {
	data []byte
	read int // data[:read] has been consumed
	next *chunk
}

func chunkClass(size int) int {
	return max(bits.Len(uint(max(size, 1)-1)), minChunkBits) - minChunkBits
}

// newChunk returns an empty chunk with room for at least size bytes.
func newChunk(size int) *chunk {
	class := chunkClass(size)
	if c, ok := chunkPools[class].Get().(*chunk); ok {
		return c
	}
	return &chunk{data: make([]byte, 0, 1<<(class+minChunkBits))}
}

func (c *chunk) unread() []byte { return c.data[c.read:] }

func (c *chunk) free() {
	if c != nil {
		*c = chunk{data: c.data[:0]}
		chunkPools[chunkClass(cap(c.data))].Put(c)
	}
}

// chunkQueue holds received bytes. It fills each chunk before it adds another,
// so that tiny frames cost no more memory than their bytes.
type chunkQueue struct {
	head, tail *chunk
}

func (q *chunkQueue) empty() bool { return q.head == nil }

func (q *chunkQueue) push(c *chunk) {
	if q.empty() {
		q.head, q.tail = c, c
		return
	}
	n := min(cap(q.tail.data)-len(q.tail.data), len(c.unread()))
	q.tail.data = append(q.tail.data, c.unread()[:n]...)
	c.read += n
	if len(c.unread()) == 0 {
		c.free()
		return
	}
	if c.read > cap(c.data)/16 {
		c.data, c.read = append(c.data[:0], c.unread()...), 0
	}
	q.tail.next, q.tail = c, c
}

func (q *chunkQueue) pop() *chunk {
	c := q.head
	if q.head, c.next = c.next, nil; q.empty() {
		q.tail = nil
	}
	return c
}

// unpop returns a chunk to the front.
func (q *chunkQueue) unpop(c *chunk) {
	if q.empty() {
		q.tail = c
	}
	q.head, c.next = c, q.head
}

func (q *chunkQueue) clear() {
	for !q.empty() {
		q.pop().free()
	}
}
