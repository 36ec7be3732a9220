package link

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"culvert.dev/culvert/test/testkit"
)

// history records a session's states, and when each was last entered.
type history struct {
	mu      sync.Mutex
	states  []State
	entered map[State]time.Time
}

func watch(config *Config) *history {
	h := &history{entered: map[State]time.Time{}}
	config.OnState = func(_ *Session, state State, _ error) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.states, h.entered[state] = append(h.states, state), time.Now()
	}
	return h
}

func (h *history) want(t *testing.T, states ...State) {
	t.Helper()
	synctest.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	if !slices.Equal(h.states, states) {
		t.Errorf("went through %v, want %v", h.states, states)
	}
}

func (h *history) wantWithin(t *testing.T, state State, start time.Time, limit time.Duration) {
	t.Helper()
	synctest.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	if at, ok := h.entered[state]; !ok || at.Sub(start) > limit {
		t.Errorf("want %v within %v; went through %v, that after %v", state, limit, h.states, at.Sub(start))
	}
}

func TestSilentOutageOfAnIdleLink(t *testing.T) {
	for _, connect := range []func(*pair, testing.TB, *path) *pair{(*pair).overTLS, (*pair).over} {
		for phase := 100 * time.Millisecond; phase < 2*defaultHeartbeat; phase += 1750 * time.Millisecond {
			synctest.Test(t, func(t *testing.T) {
				p, route := newPair(t), &path{rtt: 50 * time.Millisecond}
				agent, server := watch(&p.agentConfig), watch(&p.serverConfig)
				near, far := connect(p, t, route).open(t)
				time.Sleep(phase)
				route.drop(true)
				start := time.Now()
				for _, st := range []*Stream{near, far} {
					_, err := st.Read(make([]byte, 1))
					wantCode(t, err, CodeLinkLost)
				}
				agent.wantWithin(t, Doubted, start, defaultHeartbeat+minDoubt)
				agent.want(t, Connected, Doubted, Suspended, Closed)
				for _, side := range []*history{agent, server} {
					side.wantWithin(t, Suspended, start, 20*time.Second)
					side.wantWithin(t, Closed, start, 80*time.Second)
				}
			})
		}
	}
}

// overBalancer connects the pair through something that ends TCP, and copies with pass.
func (p *pair) overBalancer(t *testing.T, front, back *path, pass func(io.Writer, io.Reader) (int64, error)) *pair {
	p.simulated = true
	dialed, near := front.ends()
	far, accepted := back.ends()
	t.Cleanup(func() { near.Close(); far.Close() })
	go pass(far, near)
	go pass(near, far)
	client, server := secure(Wire(dialed), Wire(accepted))
	return p.connect(t, client, server)
}

// To either side, a balancer with nothing behind it is like the kernel of a hung process: it acknowledges everything.
func TestSilenceBehindALoadBalancer(t *testing.T) {
	for _, serverIsSilent := range []bool{true, false} {
		for phase := 100 * time.Millisecond; phase < 2*defaultHeartbeat; phase += 1750 * time.Millisecond {
			synctest.Test(t, func(t *testing.T) {
				p, front, back := newPair(t), &path{rtt: 50 * time.Millisecond}, &path{rtt: time.Millisecond}
				agent, server := watch(&p.agentConfig), watch(&p.serverConfig)
				p.overBalancer(t, front, back, io.Copy)
				time.Sleep(phase)
				start := time.Now()
				back.drop(serverIsSilent)
				front.drop(!serverIsSilent)
				time.Sleep(time.Minute)
				agent.wantWithin(t, Doubted, start, 17*time.Second)
				agent.wantWithin(t, Suspended, start, 20*time.Second)
				server.wantWithin(t, Suspended, start, 20*time.Second)
			})
		}
	}
}

func TestAnIdleLinkDoesNotDoubtAServerThatIsOnlySlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, back := newPair(t), &path{}
		agent := watch(&p.agentConfig)
		p.overBalancer(t, &path{rtt: 50 * time.Millisecond}, back, io.Copy)
		back.change(func() { back.rtt = 2 * time.Second })
		time.Sleep(time.Hour)
		agent.want(t, Connected)
	})
}

func copyWholeRecords(to io.Writer, from io.Reader) (int64, error) {
	for {
		record := make([]byte, 5)
		_, err := io.ReadFull(from, record)
		if err == nil {
			record = slices.Concat(record, make([]byte, binary.BigEndian.Uint16(record[3:])))
			_, err = io.ReadFull(from, record[5:])
		}
		if err != nil {
			return 0, err
		}
		to.Write(record)
	}
}

func TestAFirewallThatPassesOnlyWholeRecordsCausesNoDoubt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t)
		agent, server := watch(&p.agentConfig), watch(&p.serverConfig)
		near, far := p.overBalancer(t, &path{rtt: 50 * time.Millisecond}, &path{rtt: 50 * time.Millisecond}, copyWholeRecords).open(t)
		time.Sleep(time.Hour)
		wantTransfer(t, near, far, 10)
		agent.want(t, Connected)
		server.want(t, Connected)
	})
}

func TestDataFollowsAnyNumberOfPulses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t).overTLS(t, &path{rtt: 50 * time.Millisecond})
		for pulses := range 50 {
			near, far := p.open(t)
			time.Sleep(time.Duration(pulses)*defaultHeartbeat + time.Second)
			wantTransfer(t, far, near, 1+pulses%2*100_000)
		}
	})
}

func TestAPingFindsOutWhetherAnIdlePeerIsThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, route := newPair(t), &path{rtt: 50 * time.Millisecond}
		server := watch(&p.serverConfig)
		p.overTLS(t, route)
		p.server.Ping()
		time.Sleep(time.Minute)
		server.want(t, Connected)

		route.drop(true)
		start := time.Now()
		p.server.Ping()
		time.Sleep(2 * time.Second)
		server.wantWithin(t, Doubted, start, minDoubt)
	})
}

func TestOpensFailQuicklyInAnOutage(t *testing.T) {
	for name, openFirst := range map[string]bool{"opened during it": false, "waiting for the far dial": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				route := &path{rtt: 50 * time.Millisecond}
				p := newPair(t).over(t, route)
				route.drop(!openFirst)
				st := testkit.Must(p.server.Open(Target{}))
				if openFirst {
					time.Sleep(20 * time.Second)
					route.drop(true)
				}
				start := time.Now()
				wantCode(t, st.Confirmed(t.Context()), CodeLinkLost)
				_, err := p.server.Open(Target{})
				wantCode(t, err, CodeLinkLost)
				if waited := time.Since(start); waited < 7*time.Second || waited >= 10*time.Second {
					t.Errorf("failed after %v", waited)
				}
			})
		})
	}
}

func TestOutageWithAFullSendBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, route := newPair(t), &path{rate: 10 * megabit, rtt: 50 * time.Millisecond, buffer: 8 << 10}
		agent := watch(&p.agentConfig)
		near, far := p.overTLS(t, route).open(t)
		go io.Copy(io.Discard, near)
		time.AfterFunc(time.Second, func() { route.drop(true) })
		start := time.Now().Add(time.Second)
		_, err := far.Write(make([]byte, 8<<20))
		wantCode(t, err, CodeLinkLost)
		agent.wantWithin(t, Suspended, start, 9*time.Second)
		agent.wantWithin(t, Closed, start, 70*time.Second)
		<-p.server.Done()
		wantNothingHeld(t, p)
	})
}

func TestStreamSurvivesAnOutage(t *testing.T) {
	for _, outage := range []time.Duration{5 * time.Second, 40 * time.Second, 65 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			route := &path{rate: 10 * megabit, rtt: 50 * time.Millisecond}
			p := newPair(t).overTLS(t, route)
			near, far := p.open(t)
			time.AfterFunc(300*time.Millisecond, func() { route.drop(true) })
			done := make(chan struct{})
			go func() { wantTransfer(t, far, near, 2<<20); close(done) }()
			time.Sleep(outage)
			p.overTLS(t, &path{rtt: 50 * time.Millisecond})
			<-done
		})
	}
}

func TestSlowRadioIsDoubtedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, route := newPair(t), &path{}
		agent := watch(&p.agentConfig)
		p.over(t, route)
		route.change(func() { route.rtt = 3 * time.Second })
		time.Sleep(70 * time.Second)
		agent.want(t, Connected, Doubted, Connected)
	})
}

func TestIdleDayBehindAForgetfulNAT(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, route := newPair(t), &path{rtt: 50 * time.Millisecond, forget: 30 * time.Second}
		agent, server := watch(&p.agentConfig), watch(&p.serverConfig)
		near, far := p.overTLS(t, route).open(t)
		time.Sleep(24 * time.Hour)
		route.change(func() {
			if t.Logf("%d bytes", route.ipBytes); route.ipBytes > 1_000_000 {
				t.Error("a day costs more than 1 MB")
			}
		})
		wantTransfer(t, near, far, 10)
		agent.want(t, Connected)
		server.want(t, Connected)
	})
}

func TestAnOlderAcceptorGetsPingsAndMustAnswerThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dialed, accepted := (&path{}).ends()
		client, server := secure(Wire(dialed), accepted)
		defer accepted.Close()
		go server.Write(appendFrame(nil, kindHello, appendHello(nil, hello{version: 1, session: "s", maxStreams: 10})))
		var got []kind
		go func() {
			for frames := (frameReader{source: server}); ; {
				fr, err := frames.next()
				if err != nil {
					return
				}
				got = append(got, fr.kind)
			}
		}()
		s := testkit.Must(Connect(t.Context(), client, nil, nil, &Config{}))
		defer s.Close(nil)
		time.Sleep(defaultHeartbeat)
		if synctest.Wait(); !slices.Equal(got, []kind{kindHello, kindPing}) {
			t.Errorf("it got the frames %v", got)
		}
		time.Sleep(20*time.Second - defaultHeartbeat)
		if s.State() != Suspended {
			t.Errorf("the session is %v", s.State())
		}
	})
}

func TestBusySlowLinkIsNotTakenForDead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, route := newPair(t), &path{rate: 200 * megabit, rtt: 20 * time.Millisecond, buffer: 64 << 10}
		near, far := p.overTLS(t, route).open(t)
		// From then on, one TLS record takes twice as long as deadTimeout.
		time.AfterFunc(200*time.Millisecond, func() { route.change(func() { route.rate = 1000 }) })
		sent := randomBytes(1, 1<<20)
		go func() { far.Write(sent); far.CloseWrite() }()
		if got, err := io.ReadAll(near); err != nil || !bytes.Equal(got, sent) {
			t.Errorf("got %d bytes: %v", len(got), err)
		}
	})
}
