package links

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/memberapi"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/transport"
)

// rangesKey, in a replica's hello, gives the ranges of tunnel addresses that its host captures.
const rangesKey = "ranges"

// replicaConfig suits a data centre: a dead replica is noticed in seconds, and one
// link carries the streams of many agents. A caller's pooled connection hangs
// for as long as a link to a dead replica waits to be resumed.
func replicaConfig(budget *link.Budget) link.Config {
	return link.Config{Budget: budget, MaxStreams: 1 << 16, Heartbeat: time.Second, ResumeWindow: 3 * time.Second}
}

// replica is the link that this replica dials to another, and what it has heard over it.
type replica struct {
	endpoint endpoint
	self     func() string // this replica's ID
	client   *linkclient.Client
	// heard is set after the first list of agents, or the first failure to link.
	heard    atomic.Bool
	greeting latest.Value[protocol.Greeting]
	hosts    latest.Value[[]netip.Addr]

	mu     sync.RWMutex
	agents table[Location] // without Session
}

func (r *Registry) newReplica(e endpoint) *replica {
	p := &replica{endpoint: e, self: r.ID, agents: table[Location]{}}
	hello := link.Meta{rangesKey: strings.Trim(fmt.Sprint(r.options.TunnelRanges), "[]")}
	if r.options.Revision != "" { // A Deployment's replicas may share a node.
		hello[memberapi.InstanceKey] = r.ID()
	}
	p.client = linkclient.New(linkclient.Options{
		Identity: r.options.Identity,
		Addresses: func() ([]transport.Address, error) {
			address, err := linkclient.ParseAddress(e.address.String())
			return []transport.Address{address}, err
		},
		Dialer:   &transport.Dialer{},
		Link:     replicaConfig(r.options.Budget),
		Hello:    hello,
		MaxRetry: 500 * time.Millisecond,
		Stay:     true,
		Greeted: func(greeting protocol.Greeting) {
			p.greeting.Set(greeting)
			// It asks for a redial after a hand-over, whose old process still relays.
			if greeting.Draining || greeting.Redial {
				r.recallRelayed(p.hosts.Get())
			}
		},
		Failed: func(error) {
			if r.options.Identity.Current() != nil {
				p.heard.Store(true)
			}
		},
	})
	return p
}

// follow keeps the link to a replica, and hears its announcements, until ctx ends.
func (r *Registry) follow(ctx context.Context, p *replica) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { p.client.Run(ctx) })

	// Each session starts with a greeting, and gets a subscription of its own.
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		_, greeted := p.greeting.Watch()
		if session, _ := p.linked(); session != nil {
			err := r.readAnnouncements(ctx, p, session)
			klog.FromContext(ctx).V(2).Info("Stopped hearing of a replica's agents", "cause", err)
			return
		}
		select {
		case <-greeted:
		case <-ctx.Done():
		}
	}, 20*time.Millisecond)
}

// linked returns the session if it is up and leads to another process.
func (p *replica) linked() (*link.Session, protocol.Greeting) {
	session, err := p.client.Linked()
	greeting := p.greeting.Get()
	if err != nil || greeting.Replica == "" || greeting.Replica == p.self() {
		return nil, greeting
	}
	return session, greeting
}

// locate returns the peer's agents that this replica has announced, if it can be reached.
func (p *replica) locate(peer Peer) []Location {
	p.mu.RLock()
	found := p.agents.appendValues(nil, peer)
	p.mu.RUnlock()
	for i := range found {
		if found[i].Session, _ = p.linked(); found[i].Session == nil {
			return nil
		}
	}
	return found
}

// holds reports whether locate would find any.
func (p *replica) holds(peer Peer) bool {
	p.mu.RLock()
	announced := len(p.agents[peer]) > 0
	p.mu.RUnlock()
	if !announced {
		return false
	}
	session, _ := p.linked()
	return session != nil
}

// count returns how many agents it has announced.
func (p *replica) count() (agents int) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	for _, rows := range p.agents {
		agents += len(rows)
	}
	return agents
}

func (p *replica) learn(news announcement) {
	id := parseWireName(news.Node)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case news.Complete:
		p.heard.Store(true)
	case news.Linked:
		since := time.Now().Add(-time.Duration(news.AgeMillis) * time.Millisecond)
		location := Location{Replica: p.endpoint.node, Since: since, Health: news.Health, Way: news.Way, id: id}
		if news.AskedMillis > 0 {
			location.askedAt = time.Now().Add(-time.Duration(news.AskedMillis) * time.Millisecond)
		}
		p.agents.put(id, location)
	default:
		p.agents.remove(id)
	}
}

func (p *replica) ids() map[id]struct{} {
	p.mu.RLock()
	defer p.mu.RUnlock()
	ids := map[id]struct{}{}
	for _, rows := range p.agents {
		for _, row := range rows {
			ids[row.value.id] = struct{}{}
		}
	}
	return ids
}

func (p *replica) forget(ids map[id]struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id := range ids {
		p.agents.remove(id)
	}
}
