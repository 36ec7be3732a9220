package check

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// whyNoPod says why a DaemonSet has no pod on a node. values is "server" or "agent".
func (f *facts) whyNoPod(template *corev1.PodSpec, values string, node *corev1.Node) (cause, fix string) {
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
	repels := func(taint *corev1.Taint) bool {
		return taint.Effect != corev1.TaintEffectPreferNoSchedule && !strings.HasPrefix(taint.Key, "node.kubernetes.io/")
	}
	if taint, found := helpers.FindMatchingUntoleratedTaint(klog.Logger{}, node.Spec.Taints, template.Tolerations, repels, true); found {
		return "the pod does not tolerate its taint " + taint.ToString(), "add a toleration to the chart's " + values + ".tolerations"
	}
	return f.whyRefused("culvert-" + values)
}

// whyRefused says why a workload's controller has made no pod.
func (f *facts) whyRefused(workload string) (cause, fix string) {
	refusal := f.refusedPods[workload]
	switch {
	case strings.Contains(refusal, "PodSecurity"):
		return "Pod Security refuses the pod, which needs the host's network",
			terminal.Command("kubectl", "label", "--overwrite", "namespace", f.culvert.Namespace, "pod-security.kubernetes.io/enforce=privileged")
	case refusal != "":
		return "the apiserver refuses the pod: " + refusal, "exempt namespace " + f.culvert.Namespace + " from the policy, quota or webhook that it names"
	}
	return "its controller has not made one", "check that kube-controller-manager runs, and see " + f.kubectl("get", "events")
}

// whyNotRunning takes a pod for which install.Running is false.
func (f *facts) whyNotRunning(pod *corev1.Pod) (cause, fix string) {
	name, describe := "pod "+pod.Name, f.kubectl("describe", "pod", pod.Name)
	if pod.DeletionTimestamp != nil {
		return name + " is stopping", "wait for its successor; if it stays, start the node's kubelet"
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		ended := c.State.Terminated
		if ended == nil && c.State.Running == nil {
			ended = c.LastTerminationState.Terminated
		}
		switch {
		case c.State.Waiting != nil && strings.Contains(c.State.Waiting.Reason, "Image"):
			return fmt.Sprintf("%s cannot get its image (%s): %s", name, c.State.Waiting.Reason, terminal.Shorten(c.State.Waiting.Message, 300)),
				"load the image on the node, or set the chart's image.registry and image.pullSecrets"
		case ended != nil && ended.ExitCode != 0:
			log := strings.TrimSpace(ended.Message)
			return fmt.Sprintf("%s ended with %s (exit code %d): %s", name, ended.Reason, ended.ExitCode, log[strings.LastIndex(log, "\n")+1:]), describe
		}
	}
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return name + " cannot be scheduled: " + condition.Message, describe
		}
	}
	return name + " has not started", "wait a moment; if it stays so, see " + describe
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
