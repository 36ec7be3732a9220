package link

import (
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
)

// A frame is one byte of kind, the payload's length as a number, and the
// payload. A number is an unsigned varint; a text is a number and that many
// bytes; a meta is a number and that many pairs of texts. Receivers ignore
// unknown kinds, and bytes after the fields that they know.
//
// The dialer sends hello, and the acceptor answers hello or goodbye. After that
// either side sends any other frame at any time.
type kind byte

// These frames concern one connection, and are lost with it.
const (
	kindHello     kind = 0x01 // version, session text, received, heartbeat ms, max streams, meta, perhaps padding text, first window, resume window ms, pulses
	kindGoodbye   kind = 0x02 // code text, message text
	kindHeartbeat kind = 0x03 // empty; needs no answer
	kindPing      kind = 0x04 // empty; answered by ack
	kindAck       kind = 0x05 // received, µs on our clock when the last of that arrived, µs since then
	kindPosition  kind = 0x06 // offset of the next sequenced frame
	kindNotice    kind = 0x07 // meta
	kindWant      kind = 0x08 // empty; asks for a second connection, and from the acceptor also allows one
	kindSecond    kind = 0x09 // as hello, on a second connection; a peer that knows none refuses it
	kindDuplicate kind = 0x0a // offset, end of the stream's previous frame, sequenced frames of that stream
)

// Sequenced frames form one byte sequence in each direction, which is
// acknowledged, and replayed on a new connection. Each starts with a stream id.
const (
	firstSequenced kind = 0x40

	kindOpen    kind = 0x40 // id, node text, port, meta
	kindConfirm kind = 0x41 // id
	kindData    kind = 0x42 // id, bytes to the end of the frame
	kindBlocked kind = 0x43 // as data; it used the last of the sender's credit
	kindCredit  kind = 0x44 // id, further bytes that the peer may send
	kindRelease kind = 0x45 // id, credit that the sender gives back
	kindEnd     kind = 0x46 // id; no more data follows
	kindStop    kind = 0x47 // id; further data will be discarded
	kindReset   kind = 0x48 // id, code text, message text
)

const (
	protocolVersion = 1

	maxPayload     = 128 << 10
	maxMetaPayload = 64 << 10 // of a hello or notice
	maxOpenPayload = 4 << 10
	maxPadding     = 16 << 10
	maxMetaPairs   = 4096
	maxCode        = 64
	maxMessage     = 1024
	maxLengthBytes = 3
	maxDataHeader  = 1 + maxLengthBytes + binary.MaxVarintLen64
)

func protocolError(format string, args ...any) *Error {
	return &Error{CodeProtocol, "the peer broke the link protocol: " + fmt.Sprintf(format, args...)}
}

func malformed(k kind) *Error {
	return protocolError("frame %#x is malformed or out of range", byte(k))
}

// checkMetaSize refuses a hello or notice that is larger than the protocol allows.
func checkMetaSize(frameName string, payload []byte, meta Meta) error {
	if len(payload) > maxMetaPayload || len(meta) > maxMetaPairs {
		return &Error{CodeLimit, fmt.Sprintf("a %s may hold %d bytes and %d keys", frameName, maxMetaPayload, maxMetaPairs)}
	}
	return nil
}

func appendFrame(b []byte, k kind, payload []byte) []byte {
	return append(binary.AppendUvarint(append(b, byte(k)), uint64(len(payload))), payload...)
}

func appendNumbers(b []byte, k kind, numbers ...uint64) []byte {
	b = append(b, byte(k), 0)
	start := len(b)
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	b[start-1] = byte(len(b) - start)
	return b
}

func appendData(b []byte, k kind, id uint64, data []byte) []byte {
	return append(appendDataHeader(b, k, id, len(data)), data...)
}

func appendDataHeader(b []byte, k kind, id uint64, size int) []byte {
	var scratch [binary.MaxVarintLen64]byte
	prefix := binary.AppendUvarint(scratch[:0], id)
	return append(binary.AppendUvarint(append(b, byte(k)), uint64(len(prefix)+size)), prefix...)
}

func appendText(b []byte, text string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

func appendMeta(b []byte, meta Meta) []byte {
	b = binary.AppendUvarint(b, uint64(len(meta)))
	for _, key := range slices.Sorted(maps.Keys(meta)) {
		b = appendText(appendText(b, key), meta[key])
	}
	return b
}

func appendError(b []byte, e *Error) []byte {
	return appendText(appendText(b, printable(string(e.Code), maxCode)), printable(e.Message, maxMessage))
}

func appendTarget(b []byte, t Target) []byte {
	return appendMeta(binary.AppendUvarint(appendText(b, t.Node), uint64(t.Port)), t.Meta)
}

// fields decodes a payload. After a fault it returns zeros, so callers check
// bad once, after the last field.
type fields struct {
	rest []byte
	bad  bool
}

func (f *fields) number(limit uint64) uint64 {
	value, n := binary.Uvarint(f.rest)
	if f.bad || n <= 0 || value > limit {
		f.bad = true
		return 0
	}
	f.rest = f.rest[n:]
	return value
}

func (f *fields) offset() int64 { return int64(f.number(math.MaxInt64)) }

func (f *fields) count() int { return int(f.number(math.MaxInt32)) }

func (f *fields) microseconds() time.Duration {
	return time.Duration(f.number(1<<51)) * time.Microsecond // 71 years: sums of these cannot overflow.
}

func (f *fields) text() string {
	n := f.count()
	if n > len(f.rest) {
		f.bad = true
		return ""
	}
	text := string(f.rest[:n])
	f.rest = f.rest[n:]
	return text
}

func (f *fields) meta() Meta {
	pairs := f.number(maxMetaPairs)
	if pairs == 0 {
		return nil
	}
	meta := Meta{}
	for ; pairs > 0 && !f.bad; pairs-- {
		key := f.text()
		meta[key] = f.text()
	}
	return meta
}

func (f *fields) reason() *Error {
	return &Error{Code(printable(f.text(), maxCode)), printable(f.text(), maxMessage)}
}

func (f *fields) target() Target {
	f.bad = f.bad || len(f.rest) > maxOpenPayload
	return Target{f.text(), uint16(f.number(math.MaxUint16)), f.meta()}
}

// hello opens a connection, in both directions.
type hello struct {
	second     bool // it opens a second connection, and only its version, session and meta count
	version    int
	session    string // from the dialer, the one to resume or none
	received   int64
	heartbeat  time.Duration
	maxStreams int
	meta       Meta
	padding    int // bytes of filler; the acceptor answers with as many
	window     int // the credit that the peer's streams start with, or zero if it names none
	// resumeWindow is the acceptor's choice for both sides. A dialer names one to say that it will follow.
	resumeWindow time.Duration
	// answersPulses says that the acceptor answers a single byte with at least one.
	answersPulses bool
}

func appendHello(b []byte, h hello) []byte {
	b = appendText(binary.AppendUvarint(b, uint64(h.version)), h.session)
	for _, n := range []int64{h.received, h.heartbeat.Milliseconds(), int64(h.maxStreams)} {
		b = binary.AppendUvarint(b, uint64(n))
	}
	b = appendText(appendMeta(b, h.meta), strings.Repeat("\x00", h.padding))
	b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(h.window)), uint64(h.resumeWindow.Milliseconds()))
	if h.answersPulses {
		b = append(b, 1)
	}
	return b
}

func (f *fields) hello() hello {
	f.bad = f.bad || len(f.rest) > maxMetaPayload
	h := hello{false, f.count(), f.text(), f.offset(), time.Duration(f.count()) * time.Millisecond, f.count(), f.meta(), 0, 0, 0, false}
	// Whatever else follows is a later version's, and no fault.
	rest := fields{rest: f.rest}
	h.padding = min(len(rest.text()), maxPadding)
	h.window = rest.count()
	h.resumeWindow = min(time.Duration(rest.count())*time.Millisecond, MaxResumeWindow)
	h.answersPulses = rest.count() == 1
	return h
}

// frame is a frame as read. Whoever holds it frees the payload.
type frame struct {
	kind    kind
	size    int // on the wire, with the header
	payload *chunk
}

// frameReader holds no large buffer between frames, since most links are idle.
type frameReader struct {
	source io.Reader
	ahead  []byte // the unread part of space
	space  [128]byte
}

func (r *frameReader) readByte() (byte, error) {
	if len(r.ahead) == 0 {
		n, err := io.ReadAtLeast(r.source, r.space[:], 1)
		if err != nil {
			return 0, err
		}
		r.ahead = r.space[:n]
	}
	b := r.ahead[0]
	r.ahead = r.ahead[1:]
	return b, nil
}

func (r *frameReader) next() (frame, error) {
	k, err := r.readByte()
	if err != nil {
		return frame{}, err
	}
	length, lengthBytes := 0, 0
	for more := true; more; lengthBytes++ {
		b, err := r.readByte()
		if err != nil {
			return frame{}, err
		}
		length |= int(b&0x7f) << (7 * lengthBytes)
		more = b >= 0x80
		if length > maxPayload || more && lengthBytes == maxLengthBytes-1 {
			return frame{}, protocolError("a frame is longer than %d bytes", maxPayload)
		}
	}
	payload := newChunk(length)
	payload.read = min(cap(payload.data)-length, maxDataHeader) // With room for a header, it can be forwarded as it is.
	payload.data = payload.data[:payload.read+length]
	n := copy(payload.unread(), r.ahead)
	r.ahead = r.ahead[n:]
	if _, err := io.ReadFull(r.source, payload.unread()[n:]); err != nil {
		payload.free()
		return frame{}, err
	}
	return frame{kind(k), 1 + lengthBytes + length, payload}, nil
}
