package link

import (
	"bytes"
	"encoding/hex"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"culvert.dev/culvert/test/testkit"
)

// connectToScript returns a dialer's session, and the raw end of its peer, for
// the test to write frames to. What the session sends is discarded.
func connectToScript(t *testing.T, config *Config) (*Session, *pathEnd) {
	dialed, peer := (&path{}).ends()
	go io.Copy(io.Discard, peer)
	testkit.Must(peer.Write(appendFrame(nil, kindHello, appendHello(nil, hello{version: 1, session: "s", maxStreams: 10}))))
	s := testkit.Must(Connect(t.Context(), dialed, nil, nil, config))
	t.Cleanup(func() { s.Close(nil); peer.Close(); time.Sleep(lingerTime) })
	return s, peer
}

func openFrame(id uint64) []byte {
	return appendData(nil, kindOpen, id, appendTarget(nil, Target{Node: "edge", Port: 10250}))
}

func holdStream(_ *Session, st *Stream) { st.Confirm() }

func violations() map[string][]byte {
	opened := func(frames ...[]byte) []byte { return append(openFrame(2), slices.Concat(frames...)...) }
	return map[string][]byte{
		"oversized frame":         {byte(kindData), 0x81, 0x80, 0x08},
		"endless length":          {byte(kindData), 0x80, 0x80, 0x80, 0x80},
		"no stream id":            {byte(kindData), 0},
		"truncated ack":           appendNumbers(nil, kindAck, 0),
		"ack of unsent bytes":     appendNumbers(nil, kindAck, 1000, 0, 0),
		"position past a gap":     appendNumbers(nil, kindPosition, 1),
		"replay that differs":     opened(appendNumbers(nil, kindPosition, 1), openFrame(2)),
		"truncated notice":        appendNumbers(nil, kindNotice, 2, 0, 0),
		"truncated goodbye":       appendNumbers(nil, kindGoodbye, 9),
		"open with our parity":    openFrame(1),
		"open twice":              opened(openFrame(2)),
		"port out of range":       appendNumbers(nil, kindOpen, 2, 0, 65536, 0),
		"oversized open":          appendData(nil, kindOpen, 2, appendTarget(nil, Target{Node: strings.Repeat("n", 5000)})),
		"confirm by the opener":   opened(appendNumbers(nil, kindConfirm, 2)),
		"data beyond credit":      opened(appendData(nil, kindData, 2, make([]byte, smallWindow+1))),
		"data after end":          opened(appendNumbers(nil, kindEnd, 2), appendData(nil, kindData, 2, []byte{1})),
		"credit that overflows":   opened(appendNumbers(nil, kindCredit, 2, 1<<31-1)),
		"release of first credit": opened(appendNumbers(nil, kindRelease, 2, 1)),
		"truncated reset":         opened(appendNumbers(nil, kindReset, 2)),
	}
}

func TestViolationEndsThatSessionOnly(t *testing.T) {
	for name, frames := range violations() {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				bystander := newPair(t).over(t, &path{})
				near, far := bystander.open(t)
				s, peer := connectToScript(t, &Config{Budget: bystander.serverConfig.Budget, OnStream: holdStream})
				testkit.Must(peer.Write(frames))
				synctest.Wait()
				wantCode(t, s.Err(), CodeProtocol)
				wantTransfer(t, far, near, 1<<20)
			})
		})
	}
}

// newerPeer is a conversation with frames and fields that this version does not know.
func newerPeer() []byte {
	return slices.Concat(
		appendFrame(nil, 0x3f, []byte("unsequenced")),
		appendFrame(nil, 0xff, []byte("sequenced")),
		appendData(nil, kindOpen, 2, append(appendTarget(nil, Target{Node: "edge"}), "more"...)),
		appendNumbers(nil, kindCredit, 2, 1, 77),
		appendNumbers(nil, kindAck, 0, 0, 0, 77),
		appendData(nil, kindData, 4, []byte("for a stream that is gone")),
		appendData(nil, kindData, 2, []byte("hello")),
		appendNumbers(nil, kindEnd, 2, 77),
	)
}

func TestUnknownFramesAndFieldsAreIgnored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		accepted := make(chan *Stream, 1)
		_, peer := connectToScript(t, &Config{OnStream: func(_ *Session, st *Stream) { accepted <- st }})
		testkit.Must(peer.Write(newerPeer()))
		wantRest(t, <-accepted, "hello")
	})
}

// These bytes are the example in docs/protocol.md. Released agents depend on them.
func TestWireFormat(t *testing.T) {
	got := slices.Concat(
		appendFrame(nil, kindHello, appendHello(nil, newHello(Config{}.withDefaults(), nil))),
		openFrame(2), appendData(nil, kindData, 2, []byte("hi")), appendNumbers(nil, kindEnd, 2),
	)
	if want := "010e010000b06d80080000f21fe0d403" + "40090204656467658a5000" + "4203026869" + "460102"; hex.EncodeToString(got) != want {
		t.Errorf("got %x, want %s", got, want)
	}
}

func TestPeerThatOnlyOpensIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, peer := connectToScript(t, &Config{MaxStreams: 4, OnStream: func(s *Session, _ *Stream) { <-s.Done() }})
		peer.path.change(func() { peer.path.buffer = 1 << 10 })
		for id := uint64(2); s.Err() == nil; id += 2 {
			if id > 1<<20 {
				t.Fatal("a peer that acknowledges nothing is still served")
			}
			peer.Write(appendData(openFrame(id), kindReset, id, []byte{0, 0}))
			synctest.Wait()
			s.mu.Lock()
			if s.handlers > 8 || s.mux.urgent.Len() > 4 {
				t.Errorf("%d handlers run and %d streams are queued", s.handlers, s.mux.urgent.Len())
			}
			s.mu.Unlock()
		}
		wantCode(t, s.Err(), CodeProtocol)
	})
}

func TestTinyFramesArePacked(t *testing.T) {
	var q chunkQueue
	for i := range 1000 {
		c := newChunk(2)
		c.data, c.read = append(c.data, 0, byte(i)), 1
		q.push(c)
	}
	var got []byte
	chunks := 0
	for ; !q.empty(); chunks++ {
		got = append(got, q.pop().unread()...)
	}
	if len(got) != 1000 || got[999] != 999%256 || chunks != 4 {
		t.Errorf("%d bytes in %d chunks", len(got), chunks)
	}
}

func FuzzFrames(f *testing.F) {
	f.Add(newerPeer(), []byte{})
	f.Add(appendNumbers(newerPeer(), kindWant), appendNumbers(appendDuplicate(nil, newDuplicate(11, 0, openFrame(2))), kindPing))
	for _, frames := range violations() {
		f.Add(frames[:min(len(frames), 200)], appendDuplicate(nil, newDuplicate(11, 11, appendNumbers(nil, kindEnd, 2))))
	}
	for _, frames := range secondViolations() {
		f.Add(openFrame(2), frames)
	}
	f.Fuzz(func(t *testing.T, frames, onSecond []byte) {
		synctest.Test(t, func(t *testing.T) {
			budget := NewBudget(1 << 20)
			s, peer := connectToScript(t, &Config{Budget: budget, OnWantSecond: func(s *Session) { s.WantsSecond() }, OnStream: func(_ *Session, st *Stream) {
				defer st.Close()
				io.Copy(st, st)
			}})
			go testkit.Must(s.Open(Target{})).Write(make([]byte, 100_000))
			secondToScript(t, s).Write(onSecond)
			synctest.Wait()
			peer.Write(frames)
			time.Sleep(3 * releaseInterval)
			s.Close(nil)
			synctest.Wait()
			if s.Streams() != 0 || budget.free() != 1<<20 {
				t.Errorf("%d streams and %d bytes are left", s.Streams(), 1<<20-budget.free())
			}
		})
	})
}

func FuzzOpenRequest(f *testing.F) {
	f.Add(appendTarget(nil, Target{"edge", 10250, Meta{"a": "b", "": ""}}))
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0x07})
	f.Add([]byte{0, 0, 0x80, 0x20})
	f.Fuzz(func(t *testing.T, payload []byte) {
		first := fields{rest: payload}
		target := first.target()
		if first.bad {
			return
		}
		second := fields{rest: appendTarget(nil, target)}
		if again := second.target(); second.bad || len(second.rest) > 0 || !reflect.DeepEqual(again, target) {
			t.Errorf("%v came back as %v", target, again)
		}
	})
}

func TestAPaddedHelloIsAnsweredWithOne(t *testing.T) {
	for _, padding := range []int{0, 1500} {
		dialed, accepted := tcpPair(t)
		defer dialed.Close()
		c := newConnection(dialed)
		testkit.Check(t, c.writeHello(hello{version: protocolVersion, heartbeat: time.Second, maxStreams: 1, padding: padding}))
		defer testkit.Must(Accept(t.Context(), accepted, func(Meta) (*Session, *Error) { return nil, nil }, nil, &Config{})).Close(nil)
		if answer := testkit.Must(c.readHello()); answer.padding != padding {
			t.Errorf("%d bytes were answered with %d", padding, answer.padding)
		}
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add(appendFrame(nil, kindHello, appendHello(nil, hello{false, 2, "id", 5, time.Second, 8, Meta{"a": "b"}, 3, 4000, time.Hour, true})))
	f.Add(appendFrame(nil, kindSecond, appendHello(nil, hello{version: 1, session: "id"})))
	f.Add(appendFrame(nil, kindGoodbye, appendText(appendText(nil, "Code\n"), "\x1b\xff\u202e")))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, first []byte) {
		c := connection{frames: frameReader{source: bytes.NewReader(first)}}
		if _, err := c.readHello(); err != nil {
			if text := err.Error(); len(text) > maxMessage || !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
				t.Errorf("the error is not fit to print: %q", text)
			}
		}
	})
}
