package server

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/agent"
	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

// balancer ends TCP, and gives its connections to its backends by turns.
type balancer struct {
	backends latest.Value[[]*replica]
	front    *replica // only its address is set
	mu       sync.Mutex
	accepted int
	// hung, while locked, holds up the bytes of the backend that has it.
	hung map[netip.AddrPort]*sync.RWMutex
}

func (r *rig) startBalancer(backends ...*replica) *balancer {
	listener := testkit.Listen(r)
	b := &balancer{front: &replica{address: listener.Addr().(*net.TCPAddr).AddrPort()}, hung: map[netip.AddrPort]*sync.RWMutex{}}
	b.backends.Set(backends)
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			backends := b.backends.Get()
			backend := backends[b.count(1)%len(backends)]
			far, err := net.Dial("tcp", backend.address.String())
			if err != nil {
				near.Close()
				continue
			}
			for to, from := range map[net.Conn]net.Conn{near: far, far: near} {
				go func() {
					defer to.Close()
					io.Copy(heldUp{to, b.gate(backend)}, from)
				}()
			}
		}
	}()
	return b
}

// count returns the number of connections so far, and then adds to it.
func (b *balancer) count(more int) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.accepted += more
	return b.accepted - more
}

func (b *balancer) gate(backend *replica) *sync.RWMutex {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.hung[backend.address] == nil {
		b.hung[backend.address] = &sync.RWMutex{}
	}
	return b.hung[backend.address]
}

type heldUp struct {
	io.Writer
	gate *sync.RWMutex
}

func (h heldUp) Write(p []byte) (int, error) {
	h.gate.RLock()
	defer h.gate.RUnlock()
	return h.Writer.Write(p)
}

func quickHeartbeat(o *agent.Options) { o.Link = link.Config{Heartbeat: 100 * time.Millisecond} }

func TestAnAgentLeavesAHungReplicaBehindABalancer(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	hung, other := r.startReplica("hung"), r.startReplica("other")
	b := r.startBalancer(hung, hung, hung, other)
	a := r.startAgent("a", r.ca.Credentials(pki.Agent, "a", "uid-a"), b.front, quickHeartbeat, func(o *agent.Options) {
		o.Observe = func(cause error) {
			if cause != nil {
				t.Errorf("the agent was still without a link when it gave up the old one: %v", cause)
			}
		}
	})
	var left *link.Session
	r.await("the link", func() bool {
		left, _ = a.Linked()
		return left != nil
	})

	b.gate(hung).Lock()
	defer b.gate(hung).Unlock()
	r.await("the agent to move", func() bool { return other.held(links.Node("a")) != nil && left.Err() != nil })
	r.open(other, "a", "a")
}

func TestAnAgentWithStreamsOutwaitsAReplicasPause(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	paused, other := r.startReplica("paused"), r.startReplica("other")
	b := r.startBalancer(paused, paused, other)
	a := r.startAgent("a", r.ca.Credentials(pki.Agent, "a", "uid-a"), b.front, quickHeartbeat)
	r.await("the link", func() bool { return paused.held(links.Node("a")) != nil })
	path := r.open(paused, "a", "a")
	session := testkit.Must(a.Linked())

	b.gate(paused).Lock()
	r.await("a pause of 3 s", func() bool { return session.Silence() > 3*time.Second || session.Err() != nil })
	b.gate(paused).Unlock()
	testkit.Check(t, echo(path))
}
