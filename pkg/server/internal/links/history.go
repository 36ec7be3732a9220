package links

import (
	"maps"
	"strings"
	"time"
	"unicode"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/statusapi"
)

// history is kept for as long as its Node exists. Registry.mu guards it.
type history struct {
	// The bytes are those of sessions that have ended.
	statusapi.History
	// down is set once the present connection's end has been given a reason.
	down bool
}

// History returns what this replica has seen of a node's links.
func (r *Registry) History(node string) (seen statusapi.History) {
	r.mu.RLock()
	e := r.accepted.get(id{Peer: Node(node)})
	if h := r.histories[node]; h != nil {
		seen = h.History
	}
	r.mu.RUnlock()
	if e != nil {
		if addTraffic(&seen, e.session); !e.session.Up() {
			seen.WaitingStreams = e.session.Streams()
		}
	}
	return seen
}

// historyOf needs r.mu held. Only nodes' histories are kept: a member's agents come and go under new names.
func (r *Registry) historyOf(e *entry) *history {
	if e.id.Role != pki.Agent {
		return &history{}
	}
	if r.histories[e.id.Name] == nil {
		r.histories[e.id.Name] = &history{}
	}
	return r.histories[e.id.Name]
}

func (r *Registry) forgetDeleted() {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.histories, func(node string, _ *history) bool {
		_, exists := r.options.Cluster.NodeUID(node)
		return !exists
	})
}

// shookHands notes an agent that takes the place of old, which may be nil.
func (h *history) shookHands(agent, old *entry) {
	switch {
	case old == nil:
	case old.session != agent.session:
		h.lost("the agent started a new link")
		addTraffic(&h.History, old.session)
	case old.chain != nil && !old.identity.Expires.Equal(agent.identity.Expires):
		h.lost("the agent renewed its certificate")
	default:
		h.lost("the agent moved the link to a new connection")
	}
	h.Handshakes++
	h.down, h.LastHandshake = false, agent.since
	h.AgentVersion = shortWord(agent.session.PeerMeta()[protocol.VersionKey])
	if h.CertificateExpiry = (time.Time{}); agent.chain != nil {
		h.CertificateExpiry = agent.identity.Expires
	}
}

// lost keeps the first reason: a suspension's says more than the expiry after it.
func (h *history) lost(reason string) {
	if !h.down {
		h.down, h.LastReason, h.LastLoss = true, reason, time.Now()
	}
}

func addTraffic(to *statusapi.History, session *link.Session) {
	sent, received := session.Traffic()
	to.BytesToNode += sent
	to.BytesFromNode += received
}

// shortWord bounds text that an agent chose.
func shortWord(text string) string {
	return strings.Clone(strings.Map(func(r rune) rune {
		if r > unicode.MaxASCII || !unicode.IsPrint(r) || r == ' ' {
			return '?'
		}
		return r
	}, text[:min(len(text), 40)]))
}
