package link

import (
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"culvert.dev/culvert/test/testkit"
)

func lossyLine() *path { return &path{rate: 10 * megabit, rtt: 80 * time.Millisecond, loss: 0.01} }

func (p *pair) addSecond(t testing.TB, route *path) error {
	dialed, accepted := route.ends()
	agent, server, done := p.agent, p.server, make(chan error)
	go func() {
		_, err := Accept(t.Context(), accepted, func(Meta) (*Session, *Error) { return server, nil }, nil, &Config{})
		if errors.Is(err, ErrSecond) {
			err = nil
		}
		done <- err
	}()
	return errors.Join(agent.AddSecond(t.Context(), dialed, nil), <-done)
}

// withSeconds connects over first, and answers each wish for a second connection with a new
// lossy line. It returns those lines.
func (p *pair) withSeconds(t *testing.T, first *path) func() []*path {
	var mu sync.Mutex
	var seconds []*path
	p.agentConfig.OnWantSecond = func(s *Session) {
		mu.Lock()
		defer mu.Unlock()
		route := lossyLine()
		seconds = append(seconds, route)
		go p.addSecond(t, route)
	}
	p.over(t, first)
	return func() []*path {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(seconds)
	}
}

func (p *pair) secondsOpen() (n int) {
	for _, s := range []*Session{p.agent, p.server} {
		s.mu.Lock()
		if s.second != nil {
			n++
		}
		s.mu.Unlock()
	}
	return n
}

func TestACopysLossesDoNotDelayAShell(t *testing.T) {
	for name, tc := range map[string]struct{ fromEdge, proxied, fullSocket bool }{
		"to the edge": {}, "from the edge": {fromEdge: true}, "through a proxy": {proxied: true}, "behind a full socket": {fullSocket: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, first := newPair(t), lossyLine()
				if first.proxied = tc.proxied; tc.fullSocket {
					first.buffer = 8 << 10
				}
				seconds := p.withSeconds(t, first)
				from, to := p.open(t)
				if tc.fromEdge {
					from, to = to, from
				}
				arrived := flood(from, to)
				time.Sleep(3 * time.Second)
				if echo, _ := measure(t, p, arrived, 2*secondLifetime); echo > first.rtt*21/20 || len(seconds()) != 1 {
					t.Errorf("an echo takes %v, with %d second connections so far", echo, len(seconds()))
				}
				start := time.Now()
				if p.open(t); time.Since(start) > first.rtt*21/20 {
					t.Errorf("an open takes %v", time.Since(start))
				}

				from.Reset(nil)
				measure(t, p, arrived, secondLifetime+copyPause)
				if p.secondsOpen() != 0 {
					t.Error("typing keeps the second connection open after the copy")
				}
			})
		})
	}
}

func TestASecondConnectionThatFallsSilentIsReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, first := newPair(t), lossyLine()
		states := watch(&p.serverConfig)
		first.rate = megabit
		seconds := p.withSeconds(t, first)
		arrived := flood(p.open(t))
		time.Sleep(10 * time.Second)
		seconds()[0].drop(true)
		measure(t, p, arrived, secondLifetime+3*askInterval)
		if len(seconds()) != 2 || p.secondsOpen() != 2 {
			t.Errorf("%d second connections were dialled, and %d ends are open", len(seconds()), p.secondsOpen())
		}
		states.want(t, Connected)
	})
}

func TestAFinishedStreamsEndGoesBeforeTheGoodbye(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, second := newPair(t).over(t, &path{rate: 10 * megabit, rtt: 80 * time.Millisecond, buffer: 2 << 10}), &path{}
		testkit.Check(t, p.addSecond(t, second))
		second.drop(true)
		from, to := p.open(t)
		go func() {
			from.Write(make([]byte, 100_000))
			for from.Close(); p.server.Streams() > 0; {
				time.Sleep(time.Millisecond)
			}
			p.server.Close(nil)
		}()
		if n, err := io.Copy(io.Discard, to); n != 100_000 || err != nil {
			t.Errorf("got %d bytes, and %v", n, err)
		}
	})
}

func TestOnlyACopyThatIsHeldUpGetsASecondConnection(t *testing.T) {
	for name, run := range map[string]func(*testing.T, *pair, *path){
		"a copy on a clean line": func(t *testing.T, p *pair, route *path) {
			route.change(func() { route.loss = 0 })
			measure(t, p, flood(p.open(t)), 12*time.Second)
		},
		"typing": func(t *testing.T, p *pair, _ *path) { measure(t, p, new(atomic.Int64), time.Minute) },
		"scrapes": func(t *testing.T, p *pair, _ *path) {
			for range 10 {
				near, far := p.open(t)
				wantTransfer(t, far, near, 300<<10)
				time.Sleep(15 * time.Second)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, route := newPair(t), lossyLine()
				seconds := p.withSeconds(t, route)
				if run(t, p, route); len(seconds()) > 0 {
					t.Error("it got one")
				}
			})
		})
	}
}

func TestASecondConnectionJoinsOnlyTheHeldSession(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, other := newPair(t).over(t, &path{}), newPair(t).over(t, &path{})
		for _, held := range []*Session{nil, other.server} {
			wantCode(t, (&pair{agent: p.agent, server: held}).addSecond(t, &path{}), CodeLinkLost)
		}
		testkit.Check(t, p.addSecond(t, &path{}))
		if p.over(t, &path{}); p.secondsOpen()+other.secondsOpen() != 0 || other.server.Err() != nil {
			t.Errorf("a second connection outlived its first, or disturbed another session: %v", other.server.Err())
		}
	})
}

func TestDuplicatesKeepTheirStreamsOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		accepted := make(chan *Stream, 1)
		s, first := connectToScript(t, &Config{OnStream: func(_ *Session, st *Stream) { accepted <- st }})
		second := secondToScript(t, s)
		frames := [][]byte{openFrame(2)}
		for _, text := range []string{"a", "b", "c"} {
			frames = append(frames, appendData(nil, kindData, 2, []byte(text)))
		}
		frames = append(frames, appendNumbers(nil, kindEnd, 2))
		for _, i := range []int{0, 1, 1, 3, 4} { // "b" has none.
			start := int64(len(slices.Concat(frames[:i]...)))
			testkit.Must(second.Write(appendDuplicate(nil, newDuplicate(start, start, frames[i]))))
		}
		st, got := <-accepted, make([]byte, 8)
		synctest.Wait()
		if got = got[:testkit.Must(st.Read(got))]; string(got) != "a" {
			t.Errorf("got %q from the duplicates alone", got)
		}
		second.Close()
		testkit.Must(first.Write(slices.Concat(frames[:3]...)))
		wantRest(t, st, "bc")
		testkit.Must(first.Write(slices.Concat(frames[3:]...)))
		synctest.Wait()
		if s.Err() != nil || len(s.duplicates) > 0 {
			t.Errorf("after the originals: %v, and %d duplicates are held", s.Err(), len(s.duplicates))
		}
	})
}

func TestDuplicatesAreBounded(t *testing.T) {
	for _, size := range []int{3, 5000} {
		var held duplicates
		var sender duplicator
		sent := 0
		for i := range int64(10_000) {
			d := newDuplicate(10+i*int64(size), 10, make([]byte, size))
			if held.add(d); sender.allows(d, 0, maxInFlight) {
				sent += size
			}
		}
		if len(held) > maxHeldDuplicates || len(held)*size > maxHeldDuplicateBytes || sent == 0 || sent > maxDuplicateBytes {
			t.Errorf("of duplicates of %d bytes, %d are held, and %d bytes sent in one round trip", size, len(held), sent)
		}
	}
}

// secondToScript is connectToScript for that session's second connection.
func secondToScript(t *testing.T, s *Session) *pathEnd {
	dialed, peer := (&path{}).ends()
	go io.Copy(io.Discard, peer)
	testkit.Must(peer.Write(testkit.Must(helloFrame(hello{second: true, version: 1, session: s.id}))))
	testkit.Check(t, s.AddSecond(t.Context(), dialed, nil))
	return peer
}

func secondViolations() map[string][]byte {
	of := func(frames ...byte) []byte { return appendDuplicate(nil, newDuplicate(0, 0, frames)) }
	return map[string][]byte{
		"empty duplicate":           of(),
		"duplicate of half a frame": of(openFrame(2)[:4]...),
		"duplicate of a ping":       of(byte(kindPing), 0),
		"duplicate of a violation":  of(openFrame(1)...),
		"duplicate that overflows":  appendDuplicate(nil, duplicate{start: 1<<63 - 1, frames: openFrame(2)}),
		"duplicate before its past": appendDuplicate(nil, newDuplicate(1, 2, openFrame(2))),
	}
}

func TestAViolationOnTheSecondConnectionEndsTheSession(t *testing.T) {
	for name, frames := range secondViolations() {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, _ := connectToScript(t, &Config{OnStream: holdStream})
				testkit.Must(secondToScript(t, s).Write(frames))
				synctest.Wait()
				wantCode(t, s.Err(), CodeProtocol)
			})
		})
	}
}
