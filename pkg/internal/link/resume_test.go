package link

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"culvert.dev/culvert/test/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func randomBytes(seed uint64, n int) []byte {
	data := make([]byte, n)
	testkit.Must(rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data))
	return data
}

func wantCode(t *testing.T, err error, code Code) {
	t.Helper()
	if e := (*Error)(nil); !errors.As(err, &e) || e.Code != code {
		t.Errorf("got error %v, want code %s", err, code)
	}
}

// wantTransfer checks that some bytes written to w arrive at r.
func wantTransfer(t *testing.T, w io.Writer, r io.Reader, size int) {
	t.Helper()
	sent, got := randomBytes(uint64(size), size), make([]byte, size)
	go w.Write(sent)
	if _, err := io.ReadFull(r, got); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("%d bytes did not arrive intact: %v", size, err)
	}
}

// A script is what one end of a stream does in the property test.
type script struct {
	random *rand.Rand
	send   []byte
	quit   func(*Stream) // if set, called after sending, without reading to the end
}

func newScript(random *rand.Rand) script {
	s := script{random: rand.New(rand.NewPCG(random.Uint64(), 0))}
	s.send = randomBytes(random.Uint64(), random.IntN(1<<random.IntN(20)))
	switch random.IntN(8) {
	case 0:
		s.quit = func(st *Stream) { st.Close() }
	case 1:
		s.quit = func(st *Stream) { st.Reset(nil) }
	}
	return s
}

// play runs the script. Whatever happens, what arrives must be a prefix of what
// the peer sent, and all of it if it ends cleanly.
func (s script) play(t *testing.T, st *Stream, peer script) {
	var reader sync.WaitGroup
	reader.Go(func() {
		got, err := io.ReadAll(st)
		switch {
		case !bytes.HasPrefix(peer.send, got):
			t.Errorf("stream %d: the %d bytes that arrived were not sent", st.id, len(got))
		case err == nil && len(got) != len(peer.send):
			t.Errorf("stream %d: clean end after %d of %d bytes", st.id, len(got), len(peer.send))
		case err != nil && s.quit == nil && peer.quit == nil:
			t.Errorf("stream %d: %v", st.id, err)
		}
	})
	var err error
	for rest := s.send; len(rest) > 0 && err == nil; {
		n := min(len(rest), 1+s.random.IntN(1<<s.random.IntN(19)))
		_, err = st.Write(rest[:n])
		rest = rest[n:]
		time.Sleep(time.Duration(s.random.IntN(3)) * time.Millisecond)
	}
	switch {
	case err != nil:
		st.Reset(nil)
	case s.quit != nil:
		s.quit(st)
	default:
		st.CloseWrite()
	}
	reader.Wait()
	st.Close()
}

func TestStreamsSurviveCutsAtRandomOffsets(t *testing.T) {
	for seed := range uint64(200) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { cutAtRandom(t, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

func cutAtRandom(t *testing.T, random *rand.Rand) {
	p := newPair(t).over(t, &path{})
	agent, server := p.agent, p.server
	var ends sync.WaitGroup
	for range 1 + random.IntN(8) {
		near, far := p.open(t)
		a, b := newScript(random), newScript(random)
		ends.Go(func() { a.play(t, near, b) })
		ends.Go(func() { b.play(t, far, a) })
	}
	done := make(chan struct{})
	go func() { ends.Wait(); close(done) }()
	for running := true; running; {
		route := &path{
			rate: 10 * megabit << random.IntN(6), rtt: time.Duration(random.IntN(20)) * time.Millisecond,
			buffer: 1 << (10 + random.IntN(10)), cutAfter: 1 + random.IntN(1<<(6+random.IntN(13))),
		}
		// A cut may fall inside the handshake. If none has come by the next turn,
		// that one moves the session off a live connection.
		dialed, accepted := route.ends()
		_ = p.tryConnect(t, dialed, accepted)
		// Second connections are quicker or slower than the first, and are cut too.
		for range random.IntN(3) {
			_ = p.addSecond(t, &path{rtt: time.Duration(random.IntN(4)*random.IntN(8)) * time.Millisecond, cutAfter: 1 + random.IntN(1<<(5+random.IntN(12)))})
			time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond)
		}
		select {
		case <-done:
			running = false
		case <-time.After(time.Duration(random.IntN(100)) * time.Millisecond):
		}
	}
	p.over(t, &path{})
	time.Sleep(time.Second)
	if p.agent != agent || p.server != server {
		t.Fatalf("the session was replaced: %v; %v", agent.Err(), server.Err())
	}
	wantNothingHeld(t, p)
}

func wantNothingHeld(t *testing.T, p *pair) {
	t.Helper()
	for _, s := range []*Session{p.agent, p.server} {
		if streams, free := s.Streams(), s.config.Budget.free(); streams != 0 || free != 16<<20 {
			t.Errorf("%d streams and %d bytes of the budget are still held", streams, 16<<20-free)
		}
		s.mu.Lock()
		if len(s.duplicates) > 0 {
			t.Errorf("%d duplicates are still held", len(s.duplicates))
		}
		s.mu.Unlock()
	}
}

func TestRenewalDisturbsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t)
		agentStates, serverStates := watch(&p.agentConfig), watch(&p.serverConfig)
		p.overTLS(t, &path{rtt: 10 * time.Millisecond})
		unconfirmed := testkit.Must(p.agent.Open(Target{}))
		far := <-p.accepted
		p.overTLS(t, &path{rtt: 200 * time.Millisecond})
		far.Confirm()
		if err := unconfirmed.Confirmed(t.Context()); err != nil {
			t.Error(err)
		}
		wantTransfer(t, unconfirmed, far, 1<<20)
		time.Sleep(time.Minute)
		agentStates.want(t, Connected)
		serverStates.want(t, Connected)
	})
}

// lateWriter returns from each write a while after its bytes have left, as a busy process does.
type lateWriter struct{ net.Conn }

func (w lateWriter) Write(p []byte) (int, error) {
	defer time.Sleep(100 * time.Millisecond)
	return w.Conn.Write(p)
}

func TestMoveIsNoOutageAtABusyAcceptor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t)
		states := watch(&p.serverConfig)
		p.over(t, &path{})
		unconfirmed := testkit.Must(p.server.Open(Target{}))
		far := <-p.accepted
		dialed, accepted := (&path{}).ends()
		p.connect(t, dialed, lateWriter{accepted})
		far.Confirm()
		if err := unconfirmed.Confirmed(t.Context()); err != nil {
			t.Error(err)
		}
		states.want(t, Connected)
	})
}

func TestOnlyTheHeldSessionResumes(t *testing.T) {
	for name, forget := range map[string]func(*pair) (survivor *Session){
		"the agent restarted":  func(p *pair) *Session { p.agent = nil; return p.server },
		"the server restarted": func(p *pair) *Session { p.server = nil; return p.agent },
		"the server holds another session": func(p *pair) *Session {
			p.server = newSession("other", false, p.serverConfig.withDefaults(), hello{})
			return p.agent
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				route := &path{}
				p := newPair(t).over(t, route)
				defer p.agent.Close(nil)
				defer p.server.Close(nil)
				near, far := p.open(t)
				route.drop(true)
				survivor := forget(p)
				p.over(t, &path{})
				wantCode(t, survivor.Err(), CodeReplaced)
				if near.session != survivor {
					near = far
				}
				_, err := near.Read(make([]byte, 1))
				wantCode(t, err, CodeReplaced)
				near, far = p.open(t)
				wantTransfer(t, near, far, 10)
			})
		})
	}
}

func TestFailedHandshakeLeavesTheSessionAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t).over(t, &path{})
		near, far := p.open(t)

		dialed, accepted := (&path{}).ends()
		go Refuse(t.Context(), accepted, &Error{"NodeDeleted", "no such\x1b[2J node\n"})
		_, err := Connect(t.Context(), dialed, p.agent, nil, &p.agentConfig)
		if wantCode(t, err, "NodeDeleted"); err.Error() != "no such [2J node " {
			t.Errorf("got message %q", err)
		}

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		dialed, _ = (&path{}).ends()
		if _, err = Connect(ctx, dialed, p.agent, nil, &p.agentConfig); !errors.Is(err, context.DeadlineExceeded) || !dialed.closed {
			t.Errorf("got %v, want a timeout and a closed connection", err)
		}
		wantTransfer(t, near, far, 10)
	})
}

func TestTheAcceptorChoosesTheResumeWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, route := newPair(t), &path{}
		p.serverConfig.ResumeWindow = MaxResumeWindow
		near, far := p.over(t, route).open(t)
		route.drop(true)
		time.Sleep(MaxResumeWindow)
		p.over(t, &path{})
		wantTransfer(t, near, far, 10)

		dialed, accepted := (&path{}).ends()
		testkit.Check(t, newConnection(dialed).writeHello(hello{version: protocolVersion}))
		s := testkit.Must(Accept(t.Context(), accepted, func(Meta) (*Session, *Error) { return nil, nil }, nil, &p.serverConfig))
		defer s.Close(nil)
		if got := s.ResumeWindow(); got != DefaultResumeWindow {
			t.Errorf("an older dialer is awaited for %v", got)
		}
	})
}
