package link

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
)

const (
	packetHeaders = 52 // IPv4 and TCP with timestamps
	packetPayload = 1448
	delayedAck    = 40 * time.Millisecond
)

var errCut = errors.New("connection reset by the test")

// path is an in-memory TCP connection for use under synctest. Each direction
// has a buffer, a bottleneck and a delay, like a proxy in front of a slow line.
type path struct {
	rate    int // bytes a second; zero is unlimited
	rtt     time.Duration
	buffer  int           // bytes that a direction holds before Write blocks
	loss    float64       // this share of packets is resent, and holds up those behind it
	proxied bool          // the ends' kernels do not see that loss
	queue   time.Duration // unless zero, the bottleneck drops packets that would wait longer
	forget  time.Duration // a NAT drops everything once the path was idle this long

	mu         sync.Mutex
	changed    sync.Cond
	dropping   bool
	cut        bool
	cutAfter   int // bytes until the path is cut; zero is never
	lastPacket time.Time
	random     *rand.Rand
	ipBytes    int // both ways, with headers and a bare acknowledgement for each packet that is not answered at once
}

type packet struct {
	data    []byte // nil closes
	arrives time.Time
}

// pathEnd is one end of a path. It holds the packets that travel towards it.
type pathEnd struct {
	net.Conn     // The link sets no deadlines and asks for no addresses.
	path         *path
	peer         *pathEnd
	incoming     []packet
	queued       int
	busyTill     time.Time
	unackedAt    time.Time // when the last packet was read
	resent       uint32
	closed       bool
	congestion   string
	overflowedAt time.Time
	maxRate      int
	minRTT       time.Duration
}

func (p *path) ends() (a, b *pathEnd) {
	p.changed.L, p.lastPacket = &p.mu, time.Now()
	p.random = rand.New(rand.NewPCG(1, 2))
	if p.buffer == 0 {
		p.buffer = 32 << 20
	}
	a, b = &pathEnd{path: p}, &pathEnd{path: p}
	a.peer, b.peer = b, a
	return a, b
}

func (p *path) change(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
	p.changed.Broadcast()
}

func (p *path) drop(on bool) { p.change(func() { p.dropping = on }) }

func (e *pathEnd) send(data []byte) {
	p, to, now := e.path, e.peer, time.Now()
	p.dropping = p.dropping || p.forget > 0 && now.Sub(p.lastPacket) >= p.forget
	p.lastPacket = now
	p.ipBytes += len(data) + 2*packetHeaders
	if now.Sub(e.unackedAt) < delayedAck {
		p.ipBytes, e.unackedAt = p.ipBytes-packetHeaders, time.Time{}
	}
	if to.busyTill.Before(now) {
		to.busyTill = now
	}
	if p.rate > 0 {
		to.busyTill = to.busyTill.Add(time.Duration(len(data)) * time.Second / time.Duration(p.rate))
	}
	arrives := to.busyTill.Add(p.rtt / 2)
	if p.random.Float64() < p.loss || p.queue > 0 && to.busyTill.Sub(now) > p.queue && e.overflows(now) {
		arrives = arrives.Add(p.rtt * 5 / 4)
		e.resent++
	}
	to.incoming = append(to.incoming, packet{data, arrives})
	to.queued += len(data)
	p.changed.Broadcast()
}

// overflows lets a full queue drop one packet in each round trip. More would change nothing.
func (e *pathEnd) overflows(now time.Time) bool {
	if now.Sub(e.overflowedAt) < e.path.rtt+e.path.queue {
		return false
	}
	e.overflowedAt = now
	return true
}

// runCubic sends a plain transfer through e's bottleneck until ctx ends, with the window of RFC 9438.
func (e *pathEnd) runCubic(ctx context.Context, sent *atomic.Int64) {
	const step = 4 * time.Millisecond
	p, other := e.path, &pathEnd{path: e.path}
	window, peak, cutAt := 10.0, 0.0, time.Time{}
	for ; ctx.Err() == nil; time.Sleep(step) {
		p.mu.Lock()
		now := time.Now()
		queue := max(0, e.peer.busyTill.Sub(now))
		rounds := step.Seconds() / (p.rtt + queue).Seconds()
		switch {
		case queue > p.queue && other.overflows(now):
			window, peak, cutAt = window*0.7, window, now
		case peak == 0:
			window *= 1 + rounds/2
		default:
			window = max(window+rounds/2, peak+0.4*math.Pow(now.Sub(cutAt).Seconds()-math.Cbrt(peak*0.75), 3))
		}
		if queue <= p.queue {
			bytes := window * packetPayload * rounds
			e.peer.busyTill = now.Add(queue + time.Duration(bytes/float64(p.rate)*float64(time.Second)))
			sent.Add(int64(bytes))
		}
		p.mu.Unlock()
	}
}

func (e *pathEnd) Write(b []byte) (n int, err error) {
	p := e.path
	p.mu.Lock()
	defer p.mu.Unlock()
	for n < len(b) {
		switch {
		case e.closed:
			return n, net.ErrClosed
		case p.cut:
			return n, errCut
		case e.peer.queued >= p.buffer:
			p.changed.Wait()
		default:
			size := min(len(b)-n, max(packetPayload, p.rate/5000))
			e.send(append([]byte{}, b[n:n+size]...))
			n += size
			if rate := cmp.Or(e.maxRate, p.rate*5/4); p.queue > 0 { // TCP spaces its packets.
				p.mu.Unlock()
				time.Sleep(time.Duration(size) * time.Second / time.Duration(rate))
				p.mu.Lock()
			}
		}
	}
	return n, nil
}

func (e *pathEnd) Read(b []byte) (int, error) {
	p := e.path
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		switch {
		case e.closed:
			return 0, net.ErrClosed
		case p.cut:
			return 0, errCut
		case p.dropping || len(e.incoming) == 0:
			p.changed.Wait()
		case time.Until(e.incoming[0].arrives) > 0:
			alarm := time.AfterFunc(time.Until(e.incoming[0].arrives), func() { p.change(func() {}) })
			p.changed.Wait()
			alarm.Stop()
		case e.incoming[0].data == nil:
			return 0, io.EOF
		default:
			return e.take(b), nil
		}
	}
}

func (e *pathEnd) take(b []byte) int {
	p, first := e.path, &e.incoming[0]
	n := copy(b, first.data)
	e.unackedAt = time.Now()
	if p.cutAfter > 0 {
		n = min(n, p.cutAfter)
		p.cutAfter -= n
		p.cut = p.cutAfter == 0
	}
	if first.data = first.data[n:]; len(first.data) == 0 {
		e.incoming = e.incoming[1:]
	}
	if e.queued -= n; p.cut || e.queued+n >= p.buffer {
		p.changed.Broadcast()
	}
	return n
}

func (e *pathEnd) Close() error {
	e.path.change(func() {
		if !e.closed {
			e.closed = true
			e.send(nil)
		}
	})
	return nil
}

func (e *pathEnd) SetWriteDeadline(time.Time) error { return nil } // TLS sets one to close.

func (e *pathEnd) Exists() bool    { return true }
func (e *pathEnd) LimitUnsent(int) {}

func (e *pathEnd) LimitRate(rate int) { e.path.change(func() { e.maxRate = rate }) }
func (e *pathEnd) Congestion() string { return socket.BBR }

func (e *pathEnd) SetCongestion(name string) {
	e.path.change(func() { e.congestion = name })
}

func (e *pathEnd) TCPInfo() (info socket.TCPInfo) {
	e.path.change(func() {
		if !e.path.proxied {
			info = socket.TCPInfo{Retransmits: e.resent, MinRTT: e.path.rtt, RTT: e.path.rtt}
			if e.path.queue > 0 {
				info.RTT += max(0, time.Until(e.peer.busyTill))
				e.minRTT = min(cmp.Or(e.minRTT, info.RTT), info.RTT)
				info.MinRTT = e.minRTT
			}
		}
	})
	return info
}

func (e *pathEnd) Delivered() (all bool) {
	e.path.change(func() { all = e.peer.queued == 0 })
	return all
}

// over connects the pair, or resumes its session, over a path without TLS.
func (p *pair) over(t testing.TB, route *path) *pair {
	t.Helper()
	p.simulated = true
	dialed, accepted := route.ends()
	return p.connect(t, dialed, accepted)
}

// overTLS is over with the layers that the product uses.
func (p *pair) overTLS(t testing.TB, route *path) *pair {
	t.Helper()
	p.simulated = true
	dialed, accepted := route.ends()
	client, server := secure(Wire(dialed), Wire(accepted))
	return p.connect(t, client, server)
}
