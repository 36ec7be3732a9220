package proxy

import (
	"context"
	"errors"
	"net/netip"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/refusal"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/server/internal/access"
	"culvert.dev/culvert/pkg/server/internal/cluster"
)

// podTarget is any port of an address in the pod ranges.
type podTarget struct {
	path    *path
	address netip.AddrPort
}

// isPod reports whether pods decide where an address leads. They do at every door if a node has
// the address too, or that node would draw a pod's traffic by reporting the pod's address.
func (p *path) isPod(view *cluster.View, address netip.Addr) bool {
	pods, policy := p.proxy.options.Pods, p.request.Policy
	switch {
	case !pods.InRange(address):
		return false
	case view == nil || len(view.Table.Claimants(address)) == 0 && !policy.Others:
		return policy.Pods
	}
	decision, _ := pods.Decide(view, address)
	return decision.Pod != ""
}

func (t *podTarget) right(*cluster.View) (access.Right, bool) {
	return access.Pods, t.path.request.Policy.Pods
}

func (t *podTarget) decide(view *cluster.View) (route.Decision, error) {
	pods, policy, address := t.path.proxy.options.Pods, t.path.request.Policy, t.address.Addr()
	if view == nil || pods.Ready() != nil {
		return route.Decision{}, errPodsUnread()
	}
	decision, err := pods.Decide(view, address)
	switch {
	case err != nil:
	case decision.Pod == "":
		err = refusal.New(refusal.UnknownPod, "", "no running pod has address %s; see kubectl get pods -A -o wide", address)
	case !policy.Pods:
		err = refusal.New(refusal.Forbidden, "", "%s is a pod's address, and this port serves only nodes; see docs/pods.md", address)
	case policy.Captured && !decision.Node.Edge:
		err = refusal.New(refusal.NotReady, "", "%s has just become a cloud pod's address, and the rules are catching up; try again", address)
	}
	return decision, err
}

func (t *podTarget) open(ctx context.Context, view *cluster.View) (leg, error) {
	t.path.servesPod = true
	decision, err := t.decide(view)
	if t.path.node = decision.Node; t.path.node != nil {
		t.path.record.Node, t.path.record.Pod = t.path.node.Name, decision.Pod
	}
	switch {
	case err != nil:
		return nil, err
	case t.path.node.Edge:
		request := t.path.linkRequest(protocol.PodMeta(t.address))
		request.Port = 0
		return t.path.openStream(ctx, t.path.node.Name, request, t.explain)
	}
	return t.path.dialDirect(ctx, decision)
}

func (t *podTarget) explain(err error) error {
	if failure, ok := errors.AsType[*link.Error](err); ok && failure.Code == link.CodeForbidden {
		return refusal.New(refusal.Forbidden, t.path.node.Name, "the agent on node %s is too old to reach pods; upgrade it", t.path.node.Name)
	}
	return explainAt(t.path.node.Name, err)
}

// stale ends a path as soon as its address stops leading to its node. A caught
// connection could not go on in any case, as its packets are no longer caught.
func (t *podTarget) stale(view *cluster.View) error {
	now, err := t.decide(view)
	switch {
	case err != nil:
		return errors.New(refusal.From(err).Message)
	case now.Node.UID != t.path.node.UID || now.Node.Edge != t.path.node.Edge:
		return errors.New("the address now belongs to a pod on another node")
	}
	return nil
}

func (t *podTarget) concerned(view *cluster.View, why *refusal.Error) (nodes []*route.Node) {
	if why.Reason != refusal.AmbiguousAddress {
		// A pod's closed port is not its node's fault, and is what "check" asks for.
		if t.path.node != nil && why.Node != "" && why.Reason != refusal.DialFailed {
			return []*route.Node{t.path.node}
		}
		return nil
	}
	for _, claim := range t.path.proxy.options.Pods.Claims(t.address.Addr()) {
		if node := view.Table.Node(claim.Node); node != nil && len(nodes) < maxConcerned {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

func errPodsUnread() error {
	return refusal.New(refusal.NotReady, "", "the server has not yet read the pods from the apiserver; try again")
}
