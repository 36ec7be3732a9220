package links

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/memberapi"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/statusapi"
)

const (
	// recallPause is how long a peer has to redial, and the pause before those that have not are asked again.
	recallPause = 2 * time.Second
	// maxRedialling slows the recall when handshakes get slow. A longer queue for the
	// processor would have agents doubt their links, and all dial at once.
	maxRedialling = 128
)

// savedRegistry is followed by the forwarded joins, and by as many of each kind as it says.
type savedRegistry struct {
	ID        string `json:"id"`
	Histories int    `json:"histories"`
	Entries   int    `json:"entries"`
	Replicas  int    `json:"replicas"`
}

type savedHistory struct {
	Node string `json:"node"`
	statusapi.History
	Down bool `json:"down,omitempty"`
}

// savedEntry is followed by its session.
type savedEntry struct {
	Role     pki.Role         `json:"role"`
	Name     string           `json:"name"`
	Instance string           `json:"instance,omitempty"`
	UID      string           `json:"uid,omitempty"`
	Expires  time.Time        `json:"expires"`
	Chain    pki.Chain        `json:"chain,omitempty"`
	Since    time.Time        `json:"since"`
	AskedAt  *time.Time       `json:"askedAt,omitempty"`
	Source   netip.Addr       `json:"source,omitzero"`
	Health   memberapi.Health `json:"health,omitzero"`
	Way
}

// savedReplica is followed by its client.
type savedReplica struct {
	Node    string         `json:"node"`
	Address netip.AddrPort `json:"address"`
	Hosts   []netip.Addr   `json:"hosts"`
	Agents  []announcement `json:"agents"`
}

// Hold starts a hand-over. From now on this process takes no link, and finds every agent at the new one.
func (r *Registry) Hold(to *link.Sender) {
	r.successor.Store(to.SendLocal(replicaConfig(r.options.Budget)))
	for _, p := range r.mesh.freeze() {
		p.client.Hold()
	}
	for _, e := range r.entries(pki.Agent, pki.Member, pki.Server) {
		e.session.Hold()
	}
	r.retire()
}

// Send moves the links to the new process. The joins on them must have been sent since Hold.
func (r *Registry) Send(to *link.Sender) {
	// Replicas go last: they are the quickest to doubt a link that is silent.
	entries, replicas := r.entries(pki.Agent, pki.Member, pki.Server), r.mesh.freeze()
	r.mu.RLock()
	histories := make([]savedHistory, 0, len(r.histories))
	for node, h := range r.histories {
		histories = append(histories, savedHistory{node, h.History, h.down})
	}
	r.mu.RUnlock()

	channel.Write(to.Channel, savedRegistry{r.ID(), len(histories), len(entries), len(replicas)})
	r.forwards.Send(to)
	for _, h := range histories {
		channel.Write(to.Channel, h)
	}
	for _, e := range entries {
		channel.Write(to.Channel, savedEntry{
			e.id.Role, e.id.Name, e.id.instance, e.identity.NodeUID, e.identity.Expires, e.chain, e.since, e.move.asked.Load(), e.source, e.location().Health, e.way,
		})
		to.Send(e.session)
	}
	for _, p := range replicas {
		channel.Write(to.Channel, savedReplica{p.endpoint.node, p.endpoint.address, p.hosts.Get(), p.known()})
		p.client.Send(to)
	}
}

// ReceiveHold reads what Hold wrote.
func (r *Registry) ReceiveHold(from *link.Receiver) {
	config := replicaConfig(r.options.Budget)
	config.OnStream = r.servePredecessor
	from.ReceiveLocal(config)
}

// Receive reads what Send wrote. Call it before Run.
func (r *Registry) Receive(from *link.Receiver) {
	saved := channel.Read[savedRegistry](from.Channel)
	r.forwards.Receive(from, r.resumeForward)
	histories := map[string]*history{}
	for range saved.Histories {
		h := channel.Read[savedHistory](from.Channel)
		histories[h.Node] = &history{h.History, h.Down}
	}
	from.OnStart(func() {
		r.id.Store(&saved.ID) // Agents name it to resume, and other replicas relay by it.
		r.mu.Lock()
		defer r.mu.Unlock()
		r.histories = histories
	})
	for range saved.Entries {
		r.receiveEntry(from)
	}
	for range saved.Replicas {
		r.receiveReplica(from)
	}
	from.OnStart(func() { r.mesh.settled.Store(true) })
}

func (r *Registry) receiveEntry(from *link.Receiver) {
	saved := channel.Read[savedEntry](from.Channel)
	e := newEntry(pki.Identity{Role: saved.Role, Name: saved.Name, NodeUID: saved.UID, Expires: saved.Expires}, saved.Chain)
	e.id.instance, e.since, e.source, e.way = saved.Instance, saved.Since, saved.Source, saved.Way
	e.move.asked.Store(saved.AskedAt)
	config := r.config(e)
	if e.health != nil {
		e.health.Set(saved.Health)
	}
	// It is filed before its session starts, so that no change of state passes it by.
	from.OnStart(func() {
		if e.session != nil {
			e.expireWithCertificate()
			r.mu.Lock()
			defer r.mu.Unlock()
			r.file(e)
		}
	})
	e.session = from.Receive(config)
}

func (r *Registry) receiveReplica(from *link.Receiver) {
	saved := channel.Read[savedReplica](from.Channel)
	p := r.newReplica(endpoint{node: saved.Node, address: saved.Address})
	p.hosts.Set(saved.Hosts)
	for _, news := range saved.Agents {
		p.learn(news)
	}
	p.client.Receive(context.Background(), from) // It serves no streams.
	from.OnStart(func() { r.mesh.replicas.Set(append(r.mesh.replicas.Get(), p)) })
}

// Recall has the peers whose connections still pass through the old process dial this one,
// at most perSecond of them, and returns when none is left. Each link works meanwhile.
func (r *Registry) Recall(ctx context.Context, perSecond float64) {
	pace := rate.NewLimiter(rate.Limit(perSecond), max(int(perSecond)/50, 1))
	for {
		piped := slices.DeleteFunc(r.entries(pki.Server, pki.Member, pki.Agent), func(e *entry) bool { return !e.session.Piped() })
		if len(piped) == 0 {
			return
		}
		redialling := map[*entry]time.Time{}
		for _, e := range piped {
			for len(redialling) >= maxRedialling && sleep(ctx, movePoll) {
				maps.DeleteFunc(redialling, func(e *entry, asked time.Time) bool { return !e.session.Piped() || time.Since(asked) > recallPause })
			}
			if pace.Wait(ctx) != nil {
				return
			}
			r.recall(e)
			redialling[e] = time.Now()
		}
		sleep(ctx, recallPause)
	}
}

func (r *Registry) recall(e *entry) {
	switch greeting := r.greeting(); {
	case !e.session.Piped():
	case e.chain != nil:
		greeting.Redial = true
		greet([]*entry{e}, greeting)
		e.session.Ping() // A dead peer would keep the old process for longer.
	case e.session.Streams() == 0: // A stock konnectivity agent cannot resume.
		e.session.Close(&link.Error{Code: link.CodeShutdown, Message: "the server was replaced"})
	}
}

// known returns what the replica has announced.
func (p *replica) known() (agents []announcement) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	for rows := range maps.Values(p.agents) {
		for _, row := range rows {
			agents = append(agents, row.value.announcement())
		}
	}
	return agents
}
