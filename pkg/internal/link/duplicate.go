package link

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"
)

// A lost packet holds up everything behind it on its connection, and beside a copy nearly every
// keystroke is behind one. So urgent frames are then sent twice: in the sequence as always, and
// as a duplicate on a second connection that carries nothing else. The first to arrive counts.
// The sequence alone is acknowledged and replayed, so the second connection may fail at any time.
//
// This file has the rules. second.go connects them to the socket.

const (
	// A copy is bulk data that has flowed for copyTime and copyBytes, with no pause of copyPause.
	// Anything less, such as a scrape, is not worth a handshake.
	copyTime  = 1500 * time.Millisecond
	copyBytes = 64 << 10
	copyPause = 3 * time.Second
	// On a shorter path, TCP repairs a loss before anyone notices.
	minSecondRTT = 2 * time.Millisecond
	// askInterval is how often the sender of a copy asks for a second connection, or to keep it.
	askInterval = 4 * time.Second

	// The duplicates of one round trip take an eighth of the pacer's limit, within these bounds.
	minDuplicateBytes = 2 << 10
	maxDuplicateBytes = 16 << 10
	// A receiver ignores duplicates beyond these. Their originals still come.
	maxHeldDuplicates     = 256
	maxHeldDuplicateBytes = 2 * maxDuplicateBytes
)

// duplicate is a run of one stream's sequenced frames.
type duplicate struct {
	start  int64  // its offset in the sequence
	after  int64  // where that stream's previous frame ends, or zero
	frames []byte // nil once applied
	end    int64
}

func newDuplicate(start, after int64, frames []byte) duplicate {
	return duplicate{start, after, frames, start + int64(len(frames))}
}

func appendDuplicate(b []byte, d duplicate) []byte {
	head := binary.AppendUvarint(binary.AppendUvarint(nil, uint64(d.start)), uint64(d.after))
	return appendFrame(b, kindDuplicate, append(head, d.frames...))
}

func (f *fields) duplicate() duplicate {
	start, after := f.offset(), f.offset()
	d := newDuplicate(start, after, slices.Clone(f.rest))
	f.bad = f.bad || d.after > d.start || d.end <= d.start
	return d
}

// duplicator is the sender's side: when to ask for a second connection, and how much to put on it.
type duplicator struct {
	bulkSince, bulkAt time.Duration
	bulkBytes         int
	ackedAt           time.Duration
	askAt             time.Duration // the earliest time to ask again

	used      int   // bytes of duplicates
	usedSince int64 // they count until the peer has acknowledged more than this
}

func (d *duplicator) sentBulk(n int, now time.Duration) {
	if now-d.bulkAt > copyPause || d.bulkBytes == 0 {
		d.bulkSince, d.bulkBytes = now, 0
	}
	d.bulkAt, d.bulkBytes = now, min(d.bulkBytes+n, copyBytes)
}

// ask reports whether a copy runs and it is time to ask, and if so takes the question as asked.
func (d *duplicator) ask(now time.Duration) bool {
	if now < d.askAt || d.bulkBytes < copyBytes || d.bulkAt-d.bulkSince < copyTime || now-d.bulkAt > copyPause {
		return false
	}
	d.askAt = now + askInterval
	return true
}

// acknowledged takes an acknowledgement of data whose oldest part was sent at sentAt. It reports
// whether acknowledgements had stopped, as they do behind a lost packet and not in a mere queue.
func (d *duplicator) acknowledged(sentAt, now, minRTT time.Duration) (heldUp bool) {
	overdue := now - max(sentAt+minRTT, d.ackedAt)
	d.ackedAt = now
	return minRTT >= minSecondRTT && overdue > max(minRTT/2, ackDelay*3/2)
}

// allows reports whether the duplicate may be sent, and if so counts it.
func (d *duplicator) allows(dup duplicate, acked int64, limit int) bool {
	if acked > d.usedSince {
		d.used, d.usedSince = 0, dup.start
	}
	size := maxDataHeader + len(dup.frames)
	if d.used+size > max(minDuplicateBytes, min(limit/8, maxDuplicateBytes)) {
		return false
	}
	d.used += size
	return true
}

// duplicates is the receiver's side: those that are ahead of the sequence, in its order. They
// outlive both connections, since an applied frame's original must be skipped whenever it comes.
type duplicates []duplicate

func (ds *duplicates) add(d duplicate) {
	held := len(d.frames)
	for _, other := range *ds {
		held += len(other.frames)
	}
	if n := len(*ds); n < maxHeldDuplicates && held <= maxHeldDuplicateBytes && (n == 0 || (*ds)[n-1].end <= d.start) {
		*ds = append(*ds, d)
	}
}

// applied reports whether the byte at offset came in a duplicate that next has returned.
func (ds duplicates) applied(offset int64) bool {
	i, _ := slices.BinarySearchFunc(ds, offset+1, func(d duplicate, end int64) int { return cmp.Compare(d.end, end) })
	return i < len(ds) && ds[i].start <= offset && ds[i].frames == nil
}

// next returns frames whose stream has had all earlier ones, or nil. The caller must apply them.
func (ds *duplicates) next(received int64) (frames []byte) {
	for len(*ds) > 0 && (*ds)[0].passed(received) {
		(*ds)[0], *ds = duplicate{}, (*ds)[1:]
	}
	for i, d := range *ds {
		if d.frames != nil && (d.after <= received || ds.applied(d.after-1)) {
			(*ds)[i].frames = nil
			return d.frames
		}
	}
	if len(*ds) == 0 {
		*ds = nil
	}
	return nil
}

// passed reports whether the sequence has made d needless.
func (d duplicate) passed(received int64) bool {
	return d.end <= received || d.frames != nil && d.start < received
}
