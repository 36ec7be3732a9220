package server

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/agent"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/internal/transport"
	"culvert.dev/culvert/pkg/server/internal/door"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

func newBalancingRig(t *testing.T, names ...string) *rig {
	t.Parallel()
	r := newRig(t)
	for _, name := range names {
		r.addReplica(name, "--rebalance-after=1ms")
	}
	return r
}

// knowing gives an agent these replicas' addresses, once it has linked to its target.
func knowing(replicas ...*replica) func(*agent.Options) {
	return func(o *agent.Options) {
		first, linked := o.Addresses, make(chan struct{}, 1)
		o.Observe = func(cause error) {
			if cause == nil && len(linked) == 0 {
				linked <- struct{}{}
			}
		}
		o.Addresses = func() (addresses []transport.Address, _ error) {
			if len(linked) == 0 {
				return first()
			}
			for _, each := range replicas {
				addresses = append(addresses, testkit.Must(linkclient.ParseAddress(each.address.String())))
			}
			return addresses, nil
		}
	}
}

func (r *rig) sessions() (counts []int) {
	for _, each := range r.replicas {
		counts = append(counts, each.sessions())
	}
	return counts
}

func TestIdleLinksEvenOutAndNoRequestFails(t *testing.T) {
	r := newBalancingRig(t, "one", "two", "three")
	first := r.replicas[0]
	var nodes []*corev1.Node
	for i := range 8 {
		nodes = append(nodes, edge(fmt.Sprint("n", i), fmt.Sprint("192.168.1.", i+1)))
	}
	r.setNodes(nodes...)
	var held []io.ReadWriter
	for i, node := range nodes {
		a := r.startAgent(node.Name, r.ca.Credentials(pki.Agent, node.Name, "uid-"+node.Name), first, knowing(r.replicas...))
		if r.awaitKnown(a, links.Node(node.Name), 1); i < 3 {
			held = append(held, r.open(r.replicas[i], node.Name, node.Name))
		}
	}
	member := r.startAgent("member shop", r.ca.Credentials(pki.Member, "shop", "uid-shop"), first, knowing(r.replicas...), func(o *agent.Options) { o.Instance = "pod" })
	r.awaitKnown(member, links.Member("shop"), 1)

	requests := 0 // A session that was left behind with a stream would count too.
	r.await("the links to even out", func() bool {
		requests++
		name := nodes[requests%len(nodes)].Name
		r.open(r.replicas[requests%3], name, name).Close()
		return slices.Equal(r.sessions(), []int{3, 3, 3})
	})
	for _, path := range held {
		testkit.Check(t, echo(path))
	}
}

// puppet is an agent that links only when a test says so.
type puppet struct {
	*rig
	name  string
	asked chan bool // each notice's Draining
}

func (p *puppet) link(at *replica, hello link.Meta) (*link.Session, error) {
	conn := tls.Client(testkit.Must(net.Dial("tcp", at.address.String())), pki.ClientTLS(p.ca.Credentials(pki.Agent, p.name, "uid-"+p.name), "", ""))
	session, err := link.Connect(p.Context(), conn, nil, hello, &link.Config{
		OnNotice: func(_ *link.Session, meta link.Meta) { p.asked <- protocol.ParseGreeting(meta).Draining },
		OnStream: func(_ *link.Session, stream *link.Stream) {
			defer stream.Close()
			stream.Confirm()
			io.WriteString(stream, p.name)
			io.Copy(stream, stream)
		},
	})
	if err == nil {
		p.Cleanup(func() { session.Close(nil) })
	}
	return session, err
}

// askPuppet links b with a stream, and a without, to the first replica. It returns once a is asked to move.
func (r *rig) askPuppet() (*puppet, *link.Session) {
	r.linkAgent("b", r.replicas[0])
	r.open(r.replicas[0], "b", "b")
	p := &puppet{r, "a", make(chan bool, 16)}
	session := testkit.Must(p.link(r.replicas[0], nil))
	r.await("the request to move", func() bool { return testkit.Receive(r, p.asked) })
	return p, session
}

func TestAnOpenWaitsForAMoveAndTakesTheNewLink(t *testing.T) {
	r := newBalancingRig(t, "one", "two")
	p, old := r.askPuppet()
	opened := make(chan error)
	for _, at := range r.replicas {
		testkit.Go(r, func(context.Context) {
			_, err := r.tryOpen(at, request(door.Connect, "a", kubeletPort))
			opened <- err
		})
	}
	fresh := testkit.Must(p.link(r.replicas[1], nil))
	for range r.replicas {
		testkit.Check(t, testkit.Receive(t, opened))
	}
	testkit.Receive(t, old.Done())
	if fresh.Streams() != 2 {
		t.Errorf("the new link has %d streams", fresh.Streams())
	}
}

func TestALinkMovesOnlyForTheBetter(t *testing.T) {
	r := newBalancingRig(t, "one", "full", "empty")
	r.setNodes(edge("a", "192.168.1.1"), edge("b", "192.168.1.2"), edge("c", "192.168.1.3"))
	r.linkAgent("c", r.replicas[1])
	p, session := r.askPuppet()
	for at, hello := range map[*replica]link.Meta{r.replicas[0]: nil, r.replicas[1]: nil, r.replicas[2]: {protocol.ViaKey: statusapi.ViaAPIServer}} {
		_, err := p.link(at, hello)
		testkit.WantError(t, err, "only to a replica that has fewer")
	}
	if testkit.Receive(t, p.asked) || session.Err() != nil {
		t.Errorf("the request was not withdrawn, or the link has ended: %v", session.Err())
	}
	r.open(r.replicas[2], "a", "a")
}

func TestAnAgentThatMovesLateKeepsItsStreamAndThenLosesTheOldSession(t *testing.T) {
	r := newBalancingRig(t, "one", "two")
	p, old := r.askPuppet()
	path := r.open(r.replicas[0], "a", "a") // It waits until the agent has had its time.
	testkit.Must(p.link(r.replicas[1], nil))
	r.await("the news", func() bool { return r.replicas[0].held(links.Node("a")) == nil })
	testkit.Check(t, echo(path))
	path.Close()
	testkit.Receive(t, old.Done())
}

func TestAgentsThatReachOneReplicaKeepTheirLinks(t *testing.T) {
	r := newBalancingRig(t, "one", "two")
	one := r.replicas[0]
	r.linkAgent("b", one)
	r.open(one, "b", "b")
	port := r.startBalancer(one)
	a := r.startAgent("a", r.ca.Credentials(pki.Agent, "a", "uid-a"), port.front, func(o *agent.Options) { o.MaxRetry = 0 })
	r.awaitKnown(a, links.Node("a"), 1)
	session := testkit.Must(a.Linked())

	r.await("an attempt to move", func() bool { return port.count(0) > 1 })
	testkit.Check(t, echo(r.open(r.replicas[1], "a", "a"))) // It waits until the agent has had its time.
	if dials := port.count(0); session.Err() != nil || dials > 5 {
		t.Errorf("the agent dialled %d times, and its link's error is %v", dials, session.Err())
	}
}
