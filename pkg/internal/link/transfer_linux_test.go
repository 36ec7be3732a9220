package link

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/test/testkit"
)

// process is one end of a link, with the joins on it.
type process struct {
	session *Session
	config  Config
	joins   *Joins[struct{}]
	sender  *Sender // once it has handed over
}

// handOver returns the next process. The old one dies after the joins if step is 0, and after the session if it is 1.
func (p *process) handOver(t *testing.T, step int) (*process, error) {
	near, far := unixPair(t)
	next := &process{config: p.config, joins: &Joins[struct{}]{}}
	next.config.Budget = NewBudget(16 << 20)
	p.sender = &Sender{Channel: channel.New(near)}
	t.Cleanup(p.sender.Close)
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		defer p.sender.Channel.Close()
		p.session.Hold()
		p.joins.Send(p.sender)
		if step == 0 {
			p.sender.Channel.Flush()
			p.sender.Channel.Interrupt()
		}
		p.sender.Send(p.session)
		if step == 1 {
			p.sender.Channel.Flush()
			p.sender.Channel.Interrupt()
		}
		channel.Write(p.sender.Channel, "end")
		p.sender.Channel.Flush()
	}()
	receiver := &Receiver{Channel: channel.New(socket.Beneath(far).(*net.UnixConn))}
	defer receiver.Channel.Close()
	next.joins.Receive(receiver, func(join Inherited[struct{}]) { next.joins.Resume(NoNote, join) })
	next.session = receiver.Receive(&next.config)
	channel.Read[string](receiver.Channel)
	<-sent
	if next.session != nil {
		t.Cleanup(func() { next.session.Close(nil) })
	}
	return next, receiver.Start()
}

// opaque hides the socket, as TLS does, so that its join cannot move.
type opaque struct{ net.Conn }

func (o opaque) CloseWrite() error { return socket.CloseWrite(o.Conn) }
func (o opaque) NetConn() net.Conn { return o.Conn }

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// attach joins a new socket of a random kind to a stream, and returns its other end.
func (p *process) attach(t *testing.T, st *Stream, kind int) halfCloser {
	var outer halfCloser
	var inner net.Conn
	if outer, inner = tcpPair(t); kind == 0 {
		outer, inner = unixPair(t)
	}
	if inner = socket.Adopt(inner); kind == 1 {
		inner = opaque{inner}
	}
	go p.joins.Join(NoNote, inner, st)
	return outer
}

func startProcesses(t *testing.T) (*pair, [2]*process) {
	p := loopbackPair(t)
	return p, [2]*process{
		{session: p.server, config: p.serverConfig, joins: &Joins[struct{}]{}},
		{session: p.agent, config: p.agentConfig, joins: &Joins[struct{}]{}},
	}
}

// Each end writes while the ends are handed over again and again. Some start to read only afterwards.
func TestStreamsOutliveTheirProcesses(t *testing.T) {
	for seed := range uint64(6) {
		random := rand.New(rand.NewPCG(seed, 16))
		p, ends := startProcesses(t)
		late := make(chan struct{})
		var traffic sync.WaitGroup
		for range 12 {
			near, far := p.open(t)
			conns := [2]halfCloser{ends[0].attach(t, near, random.IntN(5)), ends[1].attach(t, far, random.IntN(5))}
			for i, from := range conns {
				sent := randomBytes(random.Uint64(), random.IntN(1<<(10+random.IntN(13))))
				piece, stalls, endsLate := 1+random.IntN(1<<(8+random.IntN(10))), random.IntN(3) == 0, random.IntN(2) == 0
				traffic.Go(func() {
					for rest := sent; len(rest) > 0; rest = rest[min(piece, len(rest)):] {
						from.Write(rest[:min(piece, len(rest))])
					}
					if endsLate {
						<-late
					}
					from.CloseWrite()
				})
				traffic.Go(func() {
					if stalls {
						<-late
					}
					conns[1-i].SetReadDeadline(time.Now().Add(time.Minute))
					if got, err := io.ReadAll(conns[1-i]); err != nil || !bytes.Equal(got, sent) {
						t.Errorf("seed %d: %d of %d bytes arrived, intact: %t, then %v", seed, len(got), len(sent), bytes.HasPrefix(sent, got), err)
					}
				})
			}
		}
		var old []*process
		for range 8 {
			time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
			i := random.IntN(2)
			old = append(old, ends[i])
			ends[i] = testkit.Must(ends[i].handOver(t, -1))
			if p.server, p.agent = ends[0].session, ends[1].session; random.IntN(2) == 0 {
				dialed, accepted := tcpPair(t)
				p.connect(t, dialed, accepted)
			}
		}
		close(late)
		traffic.Wait()

		dialed, accepted := tcpPair(t)
		p.connect(t, dialed, accepted)
		for _, each := range old {
			testkit.Await(t, "an old process to be left with nothing", func() bool {
				connections, streams := each.sender.Left()
				return connections+streams+each.joins.Len() == 0
			})
		}
		for _, each := range ends {
			testkit.Await(t, "the budget to be whole", func() bool {
				return each.session.Streams() == 0 && each.session.config.Budget.free() == 16<<20 && each.session.config.Budget.taken.Load() == 0
			})
		}
	}
}

func TestAHandOverThatBreaksOffResetsItsStreams(t *testing.T) {
	for step := range 2 {
		p, ends := startProcesses(t)
		near, far := p.open(t)
		caller, callee := ends[0].attach(t, near, 2), ends[1].attach(t, far, 2)
		wantTransfer(t, caller, callee, 1000)
		if _, err := ends[0].handOver(t, step); err == nil {
			t.Fatal("half of the state was taken")
		}
		if _, err := io.ReadAll(caller); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the caller got %v, want a reset", err)
		}
		testkit.Await(t, "the peer to lose its connection", func() bool { return !p.agent.Up() })
	}
}

func TestASuspendedSessionAndItsNewStreamsAreHandedOver(t *testing.T) {
	p, ends := startProcesses(t)
	near, far := p.open(t)
	caller, callee := ends[0].attach(t, near, 2), ends[1].attach(t, far, 2)
	wantTransfer(t, caller, callee, 1000)

	p.agent.Hold()
	unserved := testkit.Must(p.server.Open(Target{Node: "edge", Port: 1}))
	testkit.Await(t, "the open to arrive", func() bool { return p.agent.Streams() == 2 })
	p.agent = testkit.Must(ends[1].handOver(t, -1)).session
	if served := testkit.Receive(t, p.accepted); served.session != p.agent || served.Target().Port != 1 {
		t.Error("the new process did not get the stream that was held for it")
	} else {
		served.Confirm()
	}
	testkit.Check(t, unserved.Confirmed(t.Context()))

	ends[1].sender.Close()
	testkit.Await(t, "the outage", func() bool { return !p.server.Up() })
	io.WriteString(caller, "during")
	p.server = testkit.Must(ends[0].handOver(t, -1)).session
	dialed, accepted := tcpPair(t)
	p.connect(t, dialed, accepted)
	caller.CloseWrite()
	wantRest(t, callee, "during")
}

func TestAResetDuringAHandOverIsNoEndOfFile(t *testing.T) {
	for i := range 100 {
		p, ends := startProcesses(t)
		near, far := p.open(t)
		caller, callee := ends[0].attach(t, near, 2), ends[1].attach(t, far, 2)
		wantTransfer(t, caller, callee, 10)
		time.AfterFunc(time.Duration(i)*3*time.Microsecond, func() {
			io.WriteString(caller, "last")
			socket.Reset(caller)
		})
		testkit.Must(ends[0].handOver(t, -1))
		if _, err := io.ReadAll(callee); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("the target got %v, want a reset", err)
		}
	}
}

func TestTheOldProcessTakesNoConnectionForASessionThatHasMoved(t *testing.T) {
	for _, keeps := range []bool{false, true} {
		p, ends := startProcesses(t)
		if keeps {
			p.open(t)
		}
		testkit.Must(ends[0].handOver(t, -1))
		first := p.agent
		dialed, accepted := tcpPair(t)
		if err := p.tryConnect(t, dialed, accepted); !errors.Is(err, ErrHandedOver) || p.agent != first || !first.Up() {
			t.Errorf("a late resumption got %v, and the session is %s", err, first.State())
		}

		dialed, accepted = tcpPair(t)
		go first.AddSecond(t.Context(), dialed, nil)
		Accept(t.Context(), accepted, func(Meta) (*Session, *Error) { return p.server, nil }, nil, &Config{})
		p.server.mu.Lock()
		if p.server.second != nil {
			t.Error("its duplicates would enter the sequence of the streams that were kept")
		}
		p.server.mu.Unlock()
	}
}
