package links

import (
	"context"
	"slices"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/memberapi"
)

const (
	probePause, probeTimeout = 750 * time.Millisecond, 1500 * time.Millisecond
	// The other agent must answer so many probes in a row. If it was silent too,
	// the site was cut off, and this one gets the time that its next dial may take.
	probesToFailOver, probesAfterOutage = 3, 15
)

// failOver watches the stalled session of a member's agent, and ends it if
// another agent of that member answers meanwhile. Callers keep one HTTP/2
// connection for all their requests, and would else wait out the resume window
// on a dead agent. If the whole site is cut off, the streams wait as a node's do.
//
// It does not block. The watch ends with the stall or the session.
func (r *Registry) failOver(e *entry) {
	session := e.session
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, watched := r.stalled[session]; watched {
		return
	}
	r.stalled[session] = struct{}{}
	go func() {
		if r.outlived(e.id, session) {
			session.Close(&link.Error{Code: link.CodeReplaced, Message: "the agent went silent, and another of its member's answers"})
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.stalled, session)
	}()
}

func (r *Registry) outlived(silent id, session *link.Session) bool {
	for due := probesToFailOver; session.State() != link.Connected; {
		switch {
		case session.Streams() == 0 && !session.Up():
			return false // It can get none before it resumes.
		case session.Streams() == 0:
		case !r.anotherAnswers(silent):
			due = probesAfterOutage
		case due == 1:
			return session.State() != link.Connected
		default:
			due--
		}
		select {
		case <-session.Done():
			return false
		case <-time.After(probePause):
		}
	}
	return false
}

func (r *Registry) anotherAnswers(silent id) bool {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	others := slices.DeleteFunc(r.Locate(silent.Peer), func(l Location) bool { return l.id == silent })
	// Why none answered makes no difference.
	stream, _, _ := OpenFirst(ctx, others, Request{Port: memberapi.APIServerPort})
	if stream == nil {
		return false
	}
	_ = stream.Close()
	return true
}
