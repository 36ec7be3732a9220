package check

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/internal/nodes"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/plugin/internal/apiserver"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

func (f *facts) setNodes(all []*corev1.Node) {
	described := make([]route.Node, len(all))
	for i, node := range all {
		if described[i] = nodes.Describe(node, f.culvert.Edge); f.inScope(node.Name) {
			f.scope = append(f.scope, node)
		}
	}
	f.all, f.table = all, route.NewTable(described, func(netip.Addr) bool { return false })
}

func (f *facts) edgeNodes(among []*corev1.Node) []*corev1.Node {
	return slices.DeleteFunc(slices.Clone(among), func(node *corev1.Node) bool { return !f.isEdge(node.Name) })
}

func isReady(node *corev1.Node) bool {
	return nodes.Condition(node, corev1.NodeReady).Status == corev1.ConditionTrue
}

func (f *facts) judgeNodes(v *verdict) string {
	selector := `"` + strings.Join(f.culvert.EdgeSelectors, `" or "`) + `"`
	edges := len(f.edgeNodes(f.all))
	if edges == 0 && !f.culvert.TakesMembers() { // A hub may have nothing but members.
		v.add(failed, "NoEdgeNodes", "", "the edge selector "+selector+" matches no node", f.labelAsEdge("NODE")+", or correct the chart's edgeSelector")
	}
	for _, node := range f.scope {
		switch {
		case f.isEdge(node.Name):
			f.judgeAddress(v, node)
		case f.seemsBehindNAT(node):
			v.fail("NotLabelled", node.Name, fmt.Sprintf("it does not match the edge selector, and its kubelet reports in but cannot be dialled (%s)",
				explain(f.requests[node.Name])), "if it is behind NAT: "+f.labelAsEdge(node.Name)+"; if not, open its kubelet's port to the apiserver")
		}
	}
	switch {
	case f.only == "":
		return fmt.Sprintf("%d of %s match the edge selector %s", edges, terminal.Count(len(f.all), "node"), selector)
	case f.isEdge(f.only):
		return f.only + " is an edge node"
	}
	return f.only + " is a cloud node, and is reached directly"
}

var singleLabel = regexp.MustCompile(`^[^=!, ]+=[^=, ]*$`)

func (f *facts) labelAsEdge(node string) string {
	if i := slices.IndexFunc(f.culvert.EdgeSelectors, singleLabel.MatchString); i >= 0 {
		return terminal.Command("kubectl", "label", "--overwrite", "node", node, f.culvert.EdgeSelectors[i])
	}
	return "label " + node + " to match the selector " + f.culvert.EdgeSelectors[0]
}

// seemsBehindNAT is true of a live node that the apiserver knows where to find, and cannot reach.
func (f *facts) seemsBehindNAT(node *corev1.Node) bool {
	lookupsInDoubt := slices.ContainsFunc(f.apiservers, func(a apiserver.Settings) bool { return a.Resolves() && !f.asksCulvert(a) })
	kind := classify(f.requests[node.Name])
	return isReady(node) && !apiserver.IsHost(node) && (kind == unreachable || kind == unanswered && !lookupsInDoubt)
}

// judgeAddress looks at the name or address by which apiservers seek an edge node.
func (f *facts) judgeAddress(v *verdict, node *corev1.Node) {
	apiservers, certain := f.apiservers, true
	if len(apiservers) == 0 {
		// Guess at kubeadm's setting, and let the request tell whether it matters.
		apiservers, certain = []apiserver.Settings{{AddressTypes: []string{"InternalIP", "ExternalIP"}}}, f.requests[node.Name] != nil
	}
	for _, a := range apiservers {
		target := a.Dials(node)
		address, err := netip.ParseAddr(target)
		var others []string
		// A fleet may have thousands on one address. That some share it is enough.
		claimants := f.table.Claimants(address)
		for _, other := range claimants[:min(len(claimants), 4)] {
			if other.Name != node.Name {
				others = append(others, other.Name)
			}
		}
		switch {
		case len(others) > 0:
			if more := len(claimants) - 1 - len(others); more > 0 {
				others = append(others, fmt.Sprint(more, " more"))
			}
			v.warnUnless(certain, v.fail)("SharedAddress", node.Name, fmt.Sprintf("it shares address %s with %s, so it cannot be reached by address", address, route.Enumerate(others)),
				"give each node an address of its own, or have the apiserver dial by name (docs/modes.md) or use the egress selector (docs/egress.md)")
			return
		case err != nil && target != "" && f.table.Named(target) != f.table.Node(node.Name):
			v.warnUnless(f.requests[node.Name] != nil, v.fail)("UnknownHostname", node.Name, fmt.Sprintf("the apiserver dials it as %q, a name that Culvert does not give it", target),
				"start its kubelet with --hostname-override="+node.Name)
			return
		}
	}
}
