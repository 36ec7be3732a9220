package check

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/internal/nodeapi"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// otherAgentLabel marks a node whose agent is not the DaemonSet's.
const otherAgentLabel = "culvert.dev/agent"

func (f *facts) gatherAgents(ctx context.Context) (err error) {
	if f.apiserverConfigMap, err = f.client.ConfigMaps.In(f.culvert.Namespace).Get(ctx, install.APIServerName); err != nil {
		return err
	}
	if err = f.gatherRevoked(ctx); err != nil {
		return err
	}
	if f.agentPods, err = f.culvert.AgentPods(ctx, f.only); err == nil {
		f.agentEvents, err = f.culvert.AgentEvents(ctx, f.scope, f.links)
	}
	return err
}

func (f *facts) diagnoseAgents(d *diagnosis) string {
	edges := f.edgeNodes(f.scope)
	if len(edges) == 0 {
		return "no agent is needed"
	}
	if f.links == nil && !f.noServer {
		d.unknown("no server answered, so no link is known")
	}
	shared := sharedCauses{balancer: f.diagnoseBalancer(d), apiserverConfigMap: f.diagnoseAPIServerConfigMap(d), revoked: f.diagnoseRevoked(d), awaitsCertificate: map[string]bool{}}
	for _, finding := range d.findings {
		if finding.Step == "certificates" {
			shared.awaitsCertificate[finding.Node] = true
		} else if finding.Reason == "NoReplica" && finding.Status == failed {
			shared.serverFix = finding.Fix
		}
	}
	var indirect int
	for _, node := range edges {
		if link := f.links[node.Name]; !link.Linked {
			f.diagnoseUnlinked(d, node, shared)
		} else if f.diagnoseLinked(d, node, link); link.Via == statusapi.ViaAPIServer {
			indirect++
		}
	}
	summary, through := fmt.Sprintf("all %d agents are linked", len(edges)), fmt.Sprintf(", %d of them through the apiserver", indirect)
	if len(edges) == 1 {
		summary, through = fmt.Sprintf("the agent on %s is linked to the server on %s", edges[0].Name, f.links[edges[0].Name].Replica), ", through the apiserver"
	}
	switch {
	case indirect == 0:
		return summary
	case f.viaAPIServer() == "always":
		return summary + through
	}
	return summary + through + "; opening the link port would spare the apiserver"
}

// sharedCauses are faults that have their own findings, and need not be repeated for each agent.
type sharedCauses struct {
	balancer, apiserverConfigMap bool
	revoked                      []string
	// awaitsCertificate holds the nodes whose CSRs are held up.
	awaitsCertificate map[string]bool
	// serverFix is the fix for a server that has no pod.
	serverFix string
}

func (f *facts) diagnoseLinked(d *diagnosis, node *corev1.Node, link statusapi.Link) {
	// An agent is ready whenever it is linked, so the probe must be asking something else.
	if pod := f.agentPods[node.Name]; install.Running(pod) && !install.Ready(pod) && isReady(node) && !f.within(settleTime, link.LastHandshake) {
		d.warn("HealthPortTaken", node.Name, "its agent is linked, but its pod is not ready, as when another program has "+f.healthAddress(), moveHealthPort)
	}
	if link.PathMTU > 0 {
		d.warn("SmallMTU", node.Name, fmt.Sprintf("the path to it silently drops large packets, so its link keeps to an MTU of %d", link.PathMTU),
			"the link works; for the node's other traffic, clamp TCP's MSS on the site's router, or let ICMP through")
	}
}

func (f *facts) healthAddress() string {
	return cmp.Or(f.agentFlags.Value("health-address"), "127.0.0.1:10266")
}

func (f *facts) diagnoseUnlinked(d *diagnosis, node *corev1.Node, shared sharedCauses) {
	pod, other := f.agentPods[node.Name], node.Labels[otherAgentLabel]
	event, reported := f.agentEvents[node.Name]
	if pod != nil && event.Time.Before(pod.CreationTimestamp.Time) { // An earlier agent said that.
		event, reported = install.AgentEvent{}, false
	}
	switch {
	case slices.Contains(shared.revoked, node.Name):
		d.fail("Revoked", node.Name, "it is revoked", "delete the Node, or take it off the chart's certificates.revokedNodes")
	case pod == nil && other == "":
		f.diagnoseNoAgentPod(d, node, shared)
	case !isReady(node) && !event.Time.After(nodeapi.Condition(node, corev1.NodeReady).LastTransitionTime.Time):
		d.fail("NodeOffline", node.Name, "its agent has no link, and the node is not ready", "check that the node has power and network, and that its kubelet runs")
	case pod != nil && !install.Running(pod):
		f.diagnoseAgentDown(d, node, pod, shared)
	case f.noServer:
		d.block("NoServer", node.Name, "its agent waits for a server")
	case f.links == nil:
	case shared.awaitsCertificate[node.Name]:
		d.block("NoCertificate", node.Name, "its agent waits for its certificate")
	case f.agentIsLinking(pod, event):
		d.wait(node.Name, "its agent is still linking")
	case reported:
		f.diagnoseAgentEvent(d, node, event, shared)
	case pod == nil:
		d.fail("NoAgentPod", node.Name, fmt.Sprintf("its label %s=%s keeps the agent pod off, and no other agent has linked", otherAgentLabel, other),
			"start that agent, or "+terminal.Command("kubectl", "label", "node", node.Name, otherAgentLabel+"-"))
	default:
		f.diagnoseSilentAgent(d, node)
	}
}

func (f *facts) diagnoseNoAgentPod(d *diagnosis, node *corev1.Node, shared sharedCauses) {
	cause, fix := f.whyExcluded(f.agentTemplate, "agent", node)
	if cause == "" {
		if f.podIsExpected(install.AgentName, f.agentRollout) {
			d.wait(node.Name, "its agent's pod is still to be made")
			return
		}
		cause, fix = f.whyRefused(install.AgentName)
	}
	if fix == shared.serverFix {
		d.block("NoAgentPod", node.Name, "there is no agent pod on it, for the same cause as the server's")
	} else {
		d.fail("NoAgentPod", node.Name, "there is no agent pod on it: "+cause, fix)
	}
}

func (f *facts) diagnoseAgentDown(d *diagnosis, node *corev1.Node, pod *corev1.Pod, shared sharedCauses) {
	own, _ := f.podFault(pod)
	switch {
	case own == "" && f.lacksAPIServerConfigMap() && (f.noServer || shared.apiserverConfigMap):
		d.block("AgentDown", node.Name, "its agent's pod waits for a server to write ConfigMap "+install.APIServerName)
	case f.podIsStarting(pod, f.lastServerStart()):
		d.wait(node.Name, "its agent is still starting")
	default:
		cause, fix := f.whyNotRunning(pod)
		d.fail("AgentDown", node.Name, "its agent is down: "+cause, fix)
	}
}

// lacksAPIServerConfigMap is true if agents' pods cannot start for want of the ConfigMap with the apiserver's address.
func (f *facts) lacksAPIServerConfigMap() bool {
	return f.apiserverConfigMap == nil && f.agentTemplate != nil && slices.ContainsFunc(f.agentTemplate.Volumes, func(v corev1.Volume) bool {
		return v.ConfigMap != nil && v.ConfigMap.Name == install.APIServerName
	})
}

func (f *facts) diagnoseAPIServerConfigMap(d *diagnosis) (atFault bool) {
	if atFault = f.lacksAPIServerConfigMap() && !f.noServer && !f.within(install.StartTime, f.lastServerStart()); atFault {
		d.add(failed, "NoAPIServerConfigMap", "", "no server has written ConfigMap "+install.APIServerName+", without which no agent's pod can start",
			"run the server's image of the same release as the chart; if it is, see "+f.serverLogs())
	}
	return atFault
}
