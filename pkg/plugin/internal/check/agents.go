package check

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"culvert.dev/culvert/pkg/internal/nodes"
	"culvert.dev/culvert/pkg/internal/overview"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// otherAgentLabel marks a node whose agent is not the DaemonSet's.
const otherAgentLabel = "culvert.dev/agent"

func (f *facts) gatherAgents(ctx context.Context) (err error) {
	if f.agentPods, err = f.culvert.AgentPods(ctx, f.only); err == nil {
		f.complaints, err = f.culvert.Complaints(ctx, f.scope, f.links)
	}
	return err
}

func (f *facts) judgeAgents(v *verdict) string {
	edges := f.edgeNodes(f.scope)
	if f.links == nil && len(edges) > 0 {
		v.warn("NotChecked", "", "no server answered, so no link is known", "see the replicas above")
	}
	for _, node := range edges {
		if !f.links[node.Name].Linked {
			f.judgeUnlinked(v, node)
		}
	}
	switch len(edges) {
	case 0:
		return "no agent is needed"
	case 1:
		return fmt.Sprintf("the agent on %s is linked to the server on %s", edges[0].Name, f.links[edges[0].Name].Replica)
	}
	return fmt.Sprintf("all %d agents are linked", len(edges))
}

func (f *facts) judgeUnlinked(v *verdict, node *corev1.Node) {
	pod, other := f.agentPods[node.Name], node.Labels[otherAgentLabel]
	complaint, complained := f.complaints[node.Name]
	if pod != nil && complaint.Time.Before(pod.CreationTimestamp.Time) { // An earlier agent said that.
		complaint, complained = install.Complaint{}, false
	}
	says := fmt.Sprintf("%s ago it said: %s", duration.HumanDuration(max(f.now.Sub(complaint.Time), 0)), complaint.Message)
	switch {
	case slices.ContainsFunc(f.culvert.Flags.List("revoked-nodes"), func(name string) bool { return strings.EqualFold(name, node.Name) }):
		v.fail("Revoked", node.Name, "it is revoked", "delete the Node, or take it off the chart's certificates.revokedNodes")
	case pod == nil && other == "":
		cause, fix := f.whyNoPod(f.agentTemplate, "agent", node)
		v.fail("NoAgentPod", node.Name, "there is no agent pod on it: "+cause, fix)
	case !isReady(node) && !complaint.Time.After(nodes.Condition(node, corev1.NodeReady).LastTransitionTime.Time):
		v.fail("NodeOffline", node.Name, "its agent has no link, and the node is not ready", "check that the node has power and network, and that its kubelet runs")
	case pod != nil && !install.Running(pod):
		cause, fix := f.whyNotRunning(pod)
		v.fail("AgentDown", node.Name, "its agent is down: "+cause, fix)
	case f.links == nil:
	case complaint.Reason == overview.CannotDial:
		v.fail("CannotDial", node.Name, "its agent cannot connect to the server, as if a firewall were between them; "+says,
			"let the site open TCP connections to "+cmp.Or(strings.Join(strings.Fields(f.info["addresses"]), " or "), "the server")+
				", or set the chart's server.address to one that it can reach")
	case v.blamed[node.Name] && slices.ContainsFunc(f.csrs, func(r csr) bool { return r.node == node.Name && !r.issued }):
		v.fail("NoCertificate", node.Name, "its agent has no link, and waits for its certificate", "see the certificates above")
	case complained:
		v.fail("CannotLink", node.Name, "its agent has no link; "+says, "mend what it names; the agent keeps trying")
	case pod == nil:
		v.fail("NoAgentPod", node.Name, fmt.Sprintf("its label %s=%s keeps the agent pod off, and no other agent has linked", otherAgentLabel, other),
			"start that agent, or "+terminal.Command("kubectl", "label", "node", node.Name, otherAgentLabel+"-"))
	default:
		v.fail("AgentSilent", node.Name, "its agent has no link, and has not said why: either that is new, or it cannot reach the apiserver",
			`check again in a minute; then set the chart's agent.apiServer, or run "curl 127.0.0.1:10266/readyz" on the node`)
	}
}
