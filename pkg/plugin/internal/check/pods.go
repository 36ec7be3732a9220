package check

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// whyExcluded says why a DaemonSet wants no pod on a node, or nothing if it does. values is "server" or "agent".
func (f *facts) whyExcluded(template *corev1.PodSpec, values string, node *corev1.Node) (cause, fix string) {
	if template == nil {
		return "its DaemonSet is missing", reinstall
	}
	if fits, _ := nodeaffinity.GetRequiredNodeAffinity(&corev1.Pod{Spec: *template}).Match(node); !fits {
		switch os := node.Labels[corev1.LabelOSStable]; {
		case os != "linux":
			return fmt.Sprintf("its label %s is %q", corev1.LabelOSStable, os), "Culvert runs on Linux only; leave this node out of the chart's edgeSelector"
		case values == "agent":
			return "the DaemonSet does not select it", reinstall
		case f.isEdge(node.Name):
			return "it matches the edge selector, and a server never runs on an edge node", "take its edge label off, or narrow the chart's edgeSelector"
		}
		return "the DaemonSet does not select it", "give it the labels in the chart's server.nodeSelector, or empty that value"
	}
	// The DaemonSet controller adds tolerations for Kubernetes' own taints.
	blocksPod := func(taint *corev1.Taint) bool {
		return taint.Effect != corev1.TaintEffectPreferNoSchedule && !strings.HasPrefix(taint.Key, "node.kubernetes.io/")
	}
	if taint, found := helpers.FindMatchingUntoleratedTaint(klog.Logger{}, node.Spec.Taints, template.Tolerations, blocksPod, true); found {
		return "the pod does not tolerate its taint " + taint.ToString(), "add a toleration to the chart's " + values + ".tolerations"
	}
	return "", ""
}

// whyRefused says why a workload's controller has made no pod.
func (f *facts) whyRefused(workload string) (cause, fix string) {
	var refusal string
	if event := f.refusedPods[workload]; event != nil {
		refusal = event.Message
	}
	switch {
	case strings.Contains(refusal, "insufficient quota to match these scopes"):
		return "the cluster admits pods of its priority class only into a namespace that has a quota for it: " + refusal,
			f.kubectl("create", "quota", "culvert-priority", "--hard=pods=100k", "--scopes=PriorityClass")
	case strings.Contains(refusal, " quota: "):
		return "a ResourceQuota refuses the pod: " + refusal, "raise that quota; see " + f.kubectl("describe", "quota")
	case strings.Contains(refusal, "PodSecurity"):
		return "Pod Security refuses the pod, which needs the host's network",
			terminal.Command("kubectl", "label", "--overwrite", "namespace", f.culvert.Namespace, "pod-security.kubernetes.io/enforce=privileged")
	case workload == install.AgentName && containsAny(refusal, "NET_ADMIN", "claim-state"):
		return "a policy refuses the init container that loads BBR: " + refusal,
			"set the chart's link.loadBBR to false, or exempt namespace " + f.culvert.Namespace + " from that policy"
	case refusal != "":
		return "the apiserver refuses the pod: " + refusal, "exempt namespace " + f.culvert.Namespace + " from the policy or webhook that it names"
	}
	return "its controller has not made one", "check that kube-controller-manager runs, and see " + f.kubectl("get", "events")
}

// whyNotRunning takes a pod for which install.Running is false.
func (f *facts) whyNotRunning(pod *corev1.Pod) (cause, fix string) {
	if pod.DeletionTimestamp != nil {
		return "pod " + pod.Name + " is stopping", "wait for its successor; if it stays, start the node's kubelet"
	}
	if cause, fix = f.podFault(pod); cause != "" {
		return cause, fix
	}
	return "pod " + pod.Name + " has not started", f.kubectl("describe", "pod", pod.Name)
}

// podFault returns the fault that a pod's status names, if any.
func (f *facts) podFault(pod *corev1.Pod) (cause, fix string) {
	fault := install.FaultOf(pod)
	switch {
	case fault.NoImage:
		fix = "load the image on the node, or set the chart's image.registry and image.pullSecrets"
	case strings.Contains(fault.Cause, "free ports"):
		fix = "another pod on that host has one of its ports; set the chart's server.listen.link or server.listen.metrics to a free one"
	}
	return fault.Cause, cmp.Or(fix, f.movePort(fault.Container, fault.LastLine), f.kubectl("describe", "pod", pod.Name))
}

const moveHealthPort = "set the chart's agent.healthPort to a port that is free on every edge node"

var portInUse = regexp.MustCompile(`:(\d+): bind: address already in use`)

// movePort names the chart's value for a port that a container's error says is taken.
func (f *facts) movePort(container, problem string) (fix string) {
	match := portInUse.FindStringSubmatch(problem)
	switch {
	case match == nil:
		return ""
	case container == "agent":
		return moveHealthPort
	}
	value := "tlsFrom" // Only the ports that follow it have no flag each.
	for _, flag := range slices.Sorted(maps.Keys(f.culvert.Flags)) {
		if name, isPort := strings.CutSuffix(flag, "-port"); isPort && !strings.HasPrefix(name, "kubelet") && f.culvert.Flags.Value(flag) == match[1] {
			value = name
		}
	}
	return "set the chart's server.listen." + value + " to a free port, or stop the program that has port " + match[1]
}

// runningPod returns one of Culvert's own on a node, or nil.
func (f *facts) runningPod(node string) *corev1.Pod {
	if pod := f.agentPods[node]; install.Running(pod) {
		return pod
	}
	if replica := f.replicaOn(node); replica != nil && install.Running(replica.Pod) {
		return replica.Pod
	}
	return nil
}

// runningOn selects the pods that run on a node, whoever they belong to.
func runningOn(node string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: "status.phase=Running,spec.nodeName=" + node}
}
