package proxy

import (
	"context"
	"errors"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/refusal"
	"culvert.dev/culvert/pkg/server/internal/links"
)

// openStream asks a node's agent. It does not wait for the answer, so the caller's first bytes travel with the open.
func (p *path) openStream(ctx context.Context, node string, request links.Request, explain func(error) error) (leg, error) {
	registry := p.proxy.options.Links
	agents := registry.Find(ctx, links.Node(node))
	if len(agents) == 0 {
		// The agent is to blame only if this replica could have known of it.
		if err := registry.Ready(); err != nil {
			return nil, refusal.New(refusal.NotReady, "", "the server cannot reach node %s yet (%v); try again", node, err)
		}
		return nil, refusal.New(refusal.NoAgent, node, "node %s has no agent linked; check its culvert-agent pod, and that it can reach the server", node)
	}
	if why := p.takeShare(links.Node(node), 1); why != nil {
		return nil, explain(why)
	}
	stream, err := agents[0].Open(request)
	if err != nil {
		return nil, explain(err)
	}
	return streamLeg{stream, outcomeAt(agents[0]), explain}, nil
}

// explainAt words a link's error for a caller of a node, or of a pod there.
func explainAt(node string, err error) error {
	failure, ok := errors.AsType[*link.Error](err)
	if !ok {
		return err
	}
	reason := reasonOf(failure)
	switch {
	case reason == refusal.NoAgent:
		return refusal.New(reason, node, "node %s has no agent linked (%s); check its network and its culvert-agent pod", node, failure.Message)
	case reason == refusal.Limit:
		return refusal.New(reason, node, "node %s has too many streams (%s); close some, or raise the chart's limits.streamsPerLink", node, failure.Message)
	case failure.Code == link.CodeAborted:
		return refusal.New(reason, node, "the connection to node %s was cut as it opened (%s); try again", node, failure.Message)
	}
	return refusal.New(reason, node, "%s", failure.Message)
}
