package install

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/nodeapi"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// The states of a node in a rollout.
const (
	// Current runs the wanted version.
	Current = "Current"
	// Behind runs another, and its turn has not come.
	Behind = "Behind"
	// Starting has a new pod that has had little time.
	Starting = "Starting"
	// Stuck has a new pod that does not work.
	Stuck = "Stuck"
	// Offline follows when it returns.
	Offline = "Offline"
)

// Progress is how far a rollout has come on one node.
type Progress struct {
	// Part is "server" or "agent".
	Part, Node string
	// Version is the image tag of the pod that the node runs, and Wanted that of its workload.
	Version, Wanted string
	State           string
	// Reason says why it is Stuck.
	Reason string
	// OldServes is true while an older pod is ready beside the new one.
	OldServes bool
}

// Progress returns nothing unless a rollout is under way. node, if given, narrows the agents to its own.
func (i *Installation) Progress(ctx context.Context, nodes []*corev1.Node, node string) (all []Progress, err error) {
	agents, err := i.client.DaemonSets.In(i.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + AgentName})
	if err != nil || !i.Rollout.Pending && !slices.ContainsFunc(agents, func(set *appsv1.DaemonSet) bool { return DaemonSetRollout(set).Pending }) {
		return nil, err
	}
	offline := map[string]bool{}
	for _, n := range nodes {
		offline[n.Name] = nodeapi.Condition(n, corev1.NodeReady).Status == corev1.ConditionUnknown
	}
	add := func(part string, template *corev1.PodSpec, byNode map[string][]*corev1.Pod) {
		for _, on := range slices.Sorted(maps.Keys(byNode)) {
			p := i.progressOn(byNode[on], imageTag(template), offline[on], time.Now())
			p.Part, p.Node = part, on
			all = append(all, p)
		}
	}
	servers, err := ServerPods(ctx, i.client, i.Namespace)
	if err != nil {
		return nil, err
	}
	add("server", &i.Server.Spec, byNode(slices.DeleteFunc(servers, i.replaced)))
	for _, set := range agents {
		pods, err := i.agentPods(ctx, node)
		if err != nil {
			return nil, err
		}
		add("agent", &set.Spec.Template.Spec, pods)
	}
	return all, nil
}

func (i *Installation) progressOn(pods []*corev1.Pod, wanted string, offline bool, now time.Time) Progress {
	serving, newest := servingPod(pods), slices.MaxFunc(pods, byAge)
	if offline { // Its kubelet has not heard that the old pod should stop.
		serving = slices.MinFunc(pods, byAge)
	}
	p := Progress{Version: imageTag(&serving.Spec), Wanted: wanted, State: Current}
	switch {
	case offline && (len(pods) > 1 || p.Version != wanted || serving.DeletionTimestamp != nil):
		p.State = Offline
	case !offline && newest.DeletionTimestamp == nil && !Ready(newest) && imageTag(&newest.Spec) == wanted:
		p.State, p.OldServes = Starting, Ready(serving)
		if p.Reason = i.whyStuck(newest, now); p.Reason != "" {
			p.State = Stuck
		}
	case p.Version != wanted:
		p.State = Behind
	}
	return p
}

func (i *Installation) whyStuck(pod *corev1.Pod, now time.Time) string {
	kubectl := func(verb ...string) string {
		return terminal.Command(slices.Concat([]string{"kubectl", "-n", i.Namespace}, verb, []string{pod.Name})...)
	}
	switch fault := FaultOf(pod); {
	case fault.Cause != "":
		return fault.Cause
	case Running(pod) && now.Sub(StartedAt(pod)) > StartTime:
		return "pod " + pod.Name + " runs, but does not become ready; see " + kubectl("logs")
	case !Running(pod) && now.Sub(pod.CreationTimestamp.Time) > PullTime:
		return "pod " + pod.Name + " has not started; see " + kubectl("describe", "pod")
	}
	return ""
}

func byNode(pods []*corev1.Pod) map[string][]*corev1.Pod {
	grouped := map[string][]*corev1.Pod{}
	for _, pod := range pods {
		grouped[nodeOf(pod)] = append(grouped[nodeOf(pod)], pod)
	}
	return grouped
}

// byAge puts older pods first. Within a second, one that is stopping or ready is taken for the older.
func byAge(a, b *corev1.Pod) int {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(stage(b), stage(a)))
}

// stage is how far in its life a pod has come.
func stage(pod *corev1.Pod) int {
	switch {
	case pod.DeletionTimestamp != nil:
		return 2
	case Ready(pod):
		return 1
	}
	return 0
}

// servingPod picks, among a workload's pods on one node, the newest that is ready, or else the newest.
func servingPod(pods []*corev1.Pod) *corev1.Pod {
	if ready := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !Ready(pod) }); len(ready) > 0 {
		pods = ready
	}
	return slices.MaxFunc(pods, byAge)
}
