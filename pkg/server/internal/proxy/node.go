package proxy

import (
	"context"
	"errors"
	"net/netip"

	"culvert.dev/culvert/pkg/internal/refusal"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/server/internal/access"
	"culvert.dev/culvert/pkg/server/internal/cluster"
)

// nodeTarget is a port of a node or, for a door whose scope has them, of any other host.
type nodeTarget struct{ path *path }

func (t *nodeTarget) right(view *cluster.View) (access.Right, bool) {
	port := t.path.request.Port
	return access.NodePorts, view != nil && view.Ports.Listed(port) && port != t.path.proxy.options.KubeletPort
}

func (t *nodeTarget) decide(view *cluster.View) (route.Decision, error) {
	if view == nil {
		return route.Decision{}, refusal.New(refusal.NotReady, "", "the server has not yet read the nodes from the apiserver; try again")
	}
	request := t.path.request
	return view.Decide(request.Host, request.Port, request.Policy.Scope)
}

func (t *nodeTarget) open(ctx context.Context, view *cluster.View) (leg, error) {
	decision, err := t.decide(view)
	if t.path.node = decision.Node; t.path.node != nil {
		t.path.record.Node = t.path.node.Name
	}
	switch {
	case err != nil:
		return nil, err
	case t.path.node != nil && t.path.node.Edge:
		if t.path.servesPod, err = t.path.checkEndpoint(view, t.path.node); err != nil {
			return nil, err
		}
		return t.path.openStream(ctx, t.path.node.Name, t.path.linkRequest(nil), t.explain)
	}
	return t.path.dialDirect(ctx, decision)
}

func (t *nodeTarget) explain(err error) error { return explainAt(t.path.node.Name, err) }

// stale lets a path go on if its address has merely become nobody's, as when
// a node moves: a shell that is open there still reaches the node it meant.
func (t *nodeTarget) stale(view *cluster.View) error {
	if address, _ := netip.ParseAddr(t.path.request.Host); len(view.Table.Claimants(address)) > 0 && t.path.isPod(view, address) {
		return errors.New("a pod now claims the address too")
	}
	now, err := t.decide(view)
	if now.Node != nil && (t.path.node == nil || now.Node.UID != t.path.node.UID) {
		return errors.New("the target now belongs to another node")
	}
	if why, ok := errors.AsType[*refusal.Error](err); ok && (why.Reason == refusal.PortNotListed || why.Reason == refusal.AmbiguousAddress) {
		return errors.New(why.Message)
	}
	if t.path.node != nil && t.path.node.Edge {
		if _, err := t.path.checkEndpoint(view, t.path.node); err != nil {
			return errors.New(refusal.From(err).Message)
		}
	}
	return nil
}

func (t *nodeTarget) concerned(view *cluster.View, why *refusal.Error) []*route.Node {
	if view == nil {
		return nil
	}
	if node := view.Table.Node(why.Node); node != nil {
		return []*route.Node{node}
	}
	if address, err := netip.ParseAddr(t.path.request.Host); err == nil {
		claimants := view.Table.Claimants(address)
		return claimants[:min(len(claimants), maxConcerned)]
	}
	return nil
}
