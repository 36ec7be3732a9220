package links

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/memberapi"
)

// A replica's stream whose metadata has this pair asks for announcements.
const (
	watchKey    = "watch"
	watchAgents = "agents"
)

// announcement is one JSON line of such a stream. It gives an age, not a time,
// so that the replicas' clocks need not agree.
type announcement struct {
	// Node is the agent's wireName.
	Node      string `json:"node,omitempty"`
	Linked    bool   `json:"linked,omitempty"`
	AgeMillis int64  `json:"ageMillis,omitempty"`
	// AskedMillis, unless zero, is the time since the agent was asked to move.
	AskedMillis int64 `json:"askedMillis,omitempty"`
	Way
	// Health is given for a member's agent.
	Health memberapi.Health `json:"health,omitzero"`
	// Complete follows the first list of all agents.
	Complete bool `json:"complete,omitempty"`
}

// subscriber holds what one replica has not yet been told: at most one entry for each agent.
type subscriber struct {
	bell    latest.Bell
	pending map[id]struct{} // guarded by Registry.mu
}

// announce tells the other replicas the state of an agent's link.
func (r *Registry) announce(id id) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for s := range r.subscribers {
		s.pending[id] = struct{}{}
		s.bell.Ring()
	}
}

// writeAnnouncements lists every agent, and then each change, until done is closed.
func (r *Registry) writeAnnouncements(to io.Writer, done <-chan struct{}) error {
	s := &subscriber{bell: latest.NewBell(), pending: map[id]struct{}{}}
	r.mu.Lock()
	r.subscribers[s] = struct{}{}
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		delete(r.subscribers, s)
		r.mu.Unlock()
	}()

	// Flush repeats an error of Encode's.
	buffered := bufio.NewWriter(to)
	lines := json.NewEncoder(buffered)
	for _, e := range r.agents() {
		_ = lines.Encode(r.describe(e.id))
	}
	_ = lines.Encode(announcement{Complete: true})
	for {
		// Once this process hands over, its links look closed. The new one lists them again.
		if err := r.retired.Err(); err != nil {
			return err
		}
		if err := buffered.Flush(); err != nil {
			return err
		}
		select {
		case <-done:
			return nil
		case <-r.retired.Done():
		case <-s.bell:
		}
		r.mu.Lock()
		changed := s.pending
		s.pending = map[id]struct{}{}
		r.mu.Unlock()
		for id := range changed {
			_ = lines.Encode(r.describe(id))
		}
	}
}

func (r *Registry) describe(id id) announcement {
	if e := r.get(id); e != nil && e.session.Up() {
		return e.location().announcement()
	}
	return announcement{Node: id.wireName()}
}

func (l Location) announcement() announcement {
	news := announcement{Node: l.id.wireName(), Linked: true, AgeMillis: time.Since(l.Since).Milliseconds(), Way: l.Way, Health: l.Health}
	if since := time.Since(l.askedAt); since < steerTime {
		news.AskedMillis = since.Milliseconds() + 1
	}
	return news
}

// readAnnouncements follows what another replica announces, until the session or ctx ends. What
// it knew before stands until the new list is complete, so that a hand-over there leaves no gap here.
func (r *Registry) readAnnouncements(ctx context.Context, from *replica, session *link.Session) error {
	stream, err := session.Open(link.Target{Meta: link.Meta{watchKey: watchAgents}})
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()

	lines, unlisted := bufio.NewScanner(stream), from.ids()
	for lines.Scan() {
		var news announcement
		if err := json.Unmarshal(lines.Bytes(), &news); err != nil {
			return fmt.Errorf("reading an announcement: %w", err)
		}
		id := parseWireName(news.Node)
		delete(unlisted, id)
		if from.learn(news); news.Linked {
			r.recheckMoved(id)
		}
		if news.Complete {
			from.forget(unlisted)
		}
	}
	return errors.Join(errors.New("the announcements ended"), lines.Err())
}
