package check

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// diagnoseEdgePods says nothing with pods off, unless the apiserver has cause to call one.
func (f *facts) diagnoseEdgePods(d *diagnosis) string {
	for _, c := range f.callees {
		f.diagnoseEdgeLockouts(d, c)
	}
	if len(f.podRanges()) == 0 {
		f.diagnosePodsOff(d)
		return ""
	}
	for _, c := range f.callees {
		f.diagnoseNodeEndpoints(d, c)
	}
	f.diagnoseOutsideRanges(d)
	inDoubt := f.diagnosePodServers(d)
	lossHasCause := f.diagnosePodCapture(d) || d.hasCause[""]
	tried, unread := 0, f.calleesUnread
	for _, probe := range f.podProbes {
		if unread = cmp.Or(unread, probe.unread); probe.pod != "" {
			tried++
			f.diagnosePodProbe(d, probe, inDoubt, lossHasCause)
		}
	}
	if unread != nil {
		d.warn("NotChecked", "", "not all was checked: "+unread.Error(), "try again, as a cluster administrator")
	}
	switch edges := len(f.edgeNodes(f.scope)); {
	case len(f.podProbes) == 0: // Earlier steps have said why.
		return ""
	case tried == 0:
		return "no pod was tried, as none was found at the edge that is neither static nor on its node's network"
	case tried < edges:
		return fmt.Sprintf("the apiserver reached a pod on %d of %d edge nodes; the others were not tried", tried, edges)
	case tried == 1:
		return "the apiserver reached pod " + f.podProbes[0].pod + " on " + f.podProbes[0].node
	}
	return fmt.Sprintf("the apiserver reached a pod on each of %d edge nodes", tried)
}

// diagnosePodsOff only warns, since the cluster may have a pod network that spans its sites.
func (f *facts) diagnosePodsOff(d *diagnosis) {
	if len(f.callees) == 0 {
		return
	}
	addresses, _ := f.endpointsOutsideRanges()
	fix := "keep it on cloud nodes, or turn pods on (docs/pods.md): " + f.reachPodsAt(addresses)
	for _, c := range f.callees {
		d.warn("PodsOff", "", fmt.Sprintf("the apiserver calls %s at the edge, on %s, and Culvert is not set to reach pods there", route.Enumerate(c.users), route.Enumerate(c.nodes())), fix)
	}
}

// diagnoseOutsideRanges reports all such pods at once, since one change fixes them. Some may be left out on purpose.
func (f *facts) diagnoseOutsideRanges(d *diagnosis) {
	addresses, nodes := f.endpointsOutsideRanges()
	status := warning
	if len(addresses) > 0 || !slices.ContainsFunc(f.podProbes, func(p podProbe) bool { return p.inside }) {
		status = failed
	}
	for _, probe := range f.podProbes {
		if len(probe.outside) > 0 {
			addresses, nodes = append(addresses, probe.outside...), append(nodes, probe.node)
		}
	}
	if len(addresses) == 0 {
		return
	}
	slices.Sort(nodes)
	d.add(status, "OutsidePodRanges", "", fmt.Sprintf("pods on %s have addresses outside the chart's pods.cidrs, such as %s, and are not reached",
		route.Enumerate(slices.Compact(nodes)), addresses[0]), f.reachPodsAt(addresses))
}

// diagnosePodServers reports what the replicas say, and returns the refusals that it has shown.
func (f *facts) diagnosePodServers(d *diagnosis) (shown []string) {
	inDoubt := map[netip.Addr]string{}
	for _, replica := range f.replicas {
		state := replica.State.Pods
		outdated := state == nil || slices.ContainsFunc(f.podRanges(), func(r netip.Prefix) bool { return !slices.Contains(state.Ranges, r) })
		switch {
		case !serves(replica): // It has its own finding, as for rules that it cannot write.
		case outdated && f.rollingOut(f.culvert.Rollout):
			d.wait(replica.Node(), "the server's pod is still to be replaced")
			d.noteCause("")
		case outdated:
			d.failHost("PodsNotServed", replica.Node(), "the server that runs here does not have the chart's pods.cidrs", "wait for its pod to be replaced, or run "+f.kubectl("delete", "pod", replica.Pod.Name))
		case state.Problem != "" && f.within(install.StartTime, install.StartedAt(replica.Pod)):
			d.wait(replica.Node(), state.Problem)
			d.noteCause("")
		case state.Problem != "":
			d.failHost("PodsNotServed", replica.Node(), "no edge pod is reached from here: "+state.Problem,
				"see "+f.kubectl("logs", replica.Pod.Name)+"; if the server lacks a right, "+reinstall)
		case f.only == "":
			maps.Copy(inDoubt, state.InDoubt)
		}
	}
	for _, address := range slices.SortedFunc(maps.Keys(inDoubt), netip.Addr.Compare) {
		cause, fix := causeAndFix(inDoubt[address])
		d.add(failed, "PodAddressInDoubt", "", cause+", so it leads to no pod", fix)
		shown = append(shown, cause)
	}
	return shown
}

// causeAndFix splits a refusal. The fix is as long as a node cares to make it, so it is cut.
func causeAndFix(refusal string) (cause, fix string) {
	cause, fix, _ = strings.Cut(refusal, "; ")
	return cause, terminal.Shorten(cmp.Or(fix, "see docs/pods.md"), maxMessage)
}

// leadsToPods is false of an apiserver whose connections to pods cannot get to Culvert.
func (f *facts) leadsToPods(a install.APIServer) bool {
	return a.EgressFile != "" || f.culvert.Intercepts() && f.replicaOn(a.Node) != nil
}

// diagnosePodCapture only warns if no webhook or API is at the edge, as pods may be on for scrapers alone.
func (f *facts) diagnosePodCapture(d *diagnosis) (found bool) {
	const egress = "point the apiserver's egress selector at Culvert (docs/egress.md)"
	record := d.warnUnless(len(f.callees) > 0, d.failHost)
	for _, a := range f.apiservers {
		switch {
		case f.leadsToPods(a):
			continue
		case !f.culvert.Intercepts():
			record("PodsNotCaptured", a.Node, "the apiserver reaches no edge pod: it has no egress selector, and Culvert intercepts nothing", f.intercept()+"; or "+egress)
		case f.culvert.OnHosts && slices.ContainsFunc(d.findings, func(earlier Finding) bool {
			return earlier.Node == a.Node && earlier.Step == "replicas" && earlier.Status != warning
		}):
			// The missing server has its own finding.
		default:
			record("PodsNotCaptured", a.Node, "the apiserver reaches no edge pod: it has no egress selector, and no server runs on its host", "run a server on that host, or "+egress)
		}
		found = true
	}
	lost := func(p podProbe) bool { return p.pod != "" && !arrived(p.err) }
	if len(f.apiservers) > 0 || d.hasCause[""] || !slices.ContainsFunc(f.podProbes, lost) || slices.ContainsFunc(f.podProbes, func(p podProbe) bool { return p.pod != "" && !lost(p) }) {
		return found
	}
	record("PodsNotCaptured", "", "none of the apiserver's requests to edge pods arrives at Culvert, which catches only those of a server's own host",
		"run a server that intercepts on the apiserver's host, or "+egress+"; a managed apiserver allows neither, so keep its webhooks and APIs on cloud nodes")
	return true
}

// diagnosePodProbe goes by the words of the server and the agent, since the egress selector passes on nothing else.
func (f *facts) diagnosePodProbe(d *diagnosis, probe podProbe, inDoubt []string, lossHasCause bool) {
	if probe.err == nil {
		return
	}
	words := explain(probe.err)
	cause, fix := causeAndFix(words)
	says := func(parts ...string) bool { return fromCulvert(probe.err) && containsAny(words, parts...) }
	subject := "pod " + probe.pod + " is not reached: "
	switch kind := classify(probe.err); {
	case says("nothing listens"), says(inDoubt...):
	case says("too old", "is not set to reach pods", "in its pod ranges") && f.rollingOut(f.agentRollout):
		d.wait(probe.node, "its agent's pod is still to be replaced")
	case says("too old"):
		d.add(failed, "AgentTooOld", probe.node, subject+cause, "run the agent of the server's release on it")
	case says("is not set to reach pods", "in its pod ranges"):
		d.add(failed, "AgentPodRanges", probe.node, subject+cause, fix)
	case says("claim address"):
		d.add(failed, "PodAddressInDoubt", probe.node, subject+cause, fix)
	case says("did not answer"):
		d.warn("PodRefused", probe.node, fmt.Sprintf("the agent got no answer from pod %s, as when a firewall drops what is sent to a closed port: %s", probe.pod, cause), fix)
	case fromCulvert(probe.err) && !d.hasCause[""]:
		d.add(failed, "PodRefused", probe.node, subject+cause, fix)
	case d.hasCause[""]:
		d.block("PodUnreachable", probe.node, subject+words)
	case lossHasCause:
	case kind == otherFailure:
		d.warn("NotChecked", probe.node, fmt.Sprintf("port %d of pod %s gave an answer that is not Culvert's, as a sidecar may: %s", closedPort, probe.pod, words),
			"try one of its own ports with kubectl get --raw /api/v1/namespaces/NAMESPACE/pods/POD:PORT/proxy/")
	default:
		d.add(failed, "PodUnreachable", probe.node, fmt.Sprintf("the request to pod %s did not arrive at Culvert: %s", probe.pod, words),
			"check that the apiserver's egress selector, if it has one, points at Culvert, and else that its host's firewall lets it reach the chart's server.listen.pods; see docs/pods.md")
	}
}
