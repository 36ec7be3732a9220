// Package link carries many byte streams between two peers over a net.Conn,
// and moves them to a new connection when that one is lost.
//
// It promises that a stream delivers exactly the bytes that were written or
// ends with an error, never with a false end of file; that a stalled stream
// delays no other; and that nothing a peer sends grows memory or goroutines
// without bound. It does not authenticate: callers run it over mutual TLS and
// offer a session for resumption only to the identity that started it.
//
// The wire format is in frame.go and docs/protocol.md. The rules are in mux,
// replayBuffer, pacer, liveness and duplicate.go, which touch neither a socket nor
// the clock; Session connects them to both. Bytes take this way:
//
//   - Join copies from a socket into a Stream (join.go, copy_reader.go).
//   - The mux picks whose bytes go next (schedule.go), as far as the stream's
//     credit (window.go) and the pacer allow.
//   - The Session writes them (send.go), and keeps them until they are
//     acknowledged (replay.go). Beside a copy on a lossy path, urgent frames also
//     go over a second connection (duplicate.go, second.go).
//   - The peer's Session reads them into the stream's inbox (receive.go, mux.go),
//     and its Join copies them to a socket (copy_stream.go).
//
// transfer.go moves all of that to a new process.
package link

import (
	"cmp"
	"strings"
	"time"
	"unicode"
)

// Code says why a stream or session ended. Codes that this package does not
// define pass through it unchanged.
type Code string

// The codes that the link itself uses or expects.
const (
	CodeForbidden  Code = "Forbidden"  // the peer's policy does not allow it
	CodeDialFailed Code = "DialFailed" // the peer could not reach the target
	CodeLimit      Code = "Limit"      // too many streams or notices
	CodeLinkLost   Code = "LinkLost"   // the connection is gone and was not replaced in time
	CodeAborted    Code = "Aborted"    // one end of the stream gave up
	CodeProtocol   Code = "Protocol"   // the peer broke the protocol
	CodeReplaced   Code = "Replaced"   // a new session took this one's place
	CodeShutdown   Code = "Shutdown"   // the session was closed on purpose
)

// Error is a reason that can cross the link. When it comes from the peer, its
// text is bounded and holds only printable characters.
type Error struct {
	Code    Code
	Message string
}

func (e *Error) Error() string {
	return cmp.Or(e.Message, string(e.Code))
}

// printable makes text safe for a log line or a terminal, in at most limit bytes.
func printable(text string, limit int) string {
	text = strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text[:min(len(text), limit)])
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), limit)], ""))
}

// Meta is a small set of named values that the link carries without reading.
type Meta map[string]string

// Target is what the opener of a stream asks to be connected to.
type Target struct {
	Node string
	Port uint16
	Meta Meta
}

// State is the condition of a session's connection.
type State int

const (
	// Connected means that the peer answers.
	Connected State = iota
	// Doubted means that the connection looks dead but is kept. A dialer should
	// race a new one, and give that up if the state returns to Connected.
	Doubted
	// Suspended means that there is no connection. Streams wait for a new one.
	Suspended
	// Closed is final.
	Closed
)

func (s State) String() string {
	return [...]string{"Connected", "Doubted", "Suspended", "Closed"}[s]
}

// Config holds a session's settings. Sessions may share one, which must not
// change afterwards. Zero values select the defaults. A resumed session keeps
// its first Config, except for Heartbeat.
type Config struct {
	// Budget bounds memory. The default has 64 MiB to spare for each session.
	Budget *Budget
	// MaxStreams bounds the streams of one session. The default is 1024.
	MaxStreams int
	// Heartbeat is how long the dialing side stays silent. The default is 14 s.
	Heartbeat time.Duration
	// ResumeWindow is how long a suspended session waits. A dialer uses the
	// acceptor's instead, unless that is too old to name one.
	ResumeWindow time.Duration
	// Padding has Connect lengthen both hellos by this many bytes, to learn
	// whether large packets pass.
	Padding int

	// OnStream gets each stream that the peer opens, on a goroutine of its own.
	// It must see to Confirm or Reset, and to Close. If nil, streams are refused.
	OnStream func(*Session, *Stream)
	// OnNotice gets what the peer passed to Notify. It must not block.
	OnNotice func(*Session, Meta)
	// OnWantSecond is called on the dialing side, every few seconds, while a copy's losses
	// delay other streams. It should see to AddSecond, and must not block.
	OnWantSecond func(*Session)
	// OnState gets each change of state with its cause, in order, starting with
	// Connected, perhaps before Connect or Accept returns. It must not block.
	OnState func(*Session, State, error)
}

// The default and the greatest ResumeWindow.
const (
	DefaultResumeWindow = time.Minute
	MaxResumeWindow     = time.Hour
)

const (
	defaultBudget     = 64 << 20
	defaultMaxStreams = 1024
	// defaultHeartbeat is short enough to leave a hung server within 20 s, and
	// long enough to cost under 1 MB a day.
	defaultHeartbeat = 14 * time.Second
)

func (c Config) withDefaults() Config {
	if c.Budget == nil {
		c.Budget = NewBudget(defaultBudget)
	}
	c.MaxStreams = cmp.Or(max(c.MaxStreams, 0), defaultMaxStreams)
	c.Heartbeat = cmp.Or(max(c.Heartbeat, 0), defaultHeartbeat)
	c.ResumeWindow = cmp.Or(max(c.ResumeWindow, 0), DefaultResumeWindow)
	return c
}
