package cluster

import (
	"context"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/server/internal/mirror"
)

const successorTimeout = 2 * time.Second

// Successor tells a stopping server whether another will take its place on this host.
// Unless it is certain that none will, the interception rules stay, so that callers
// fail instead of reaching whichever machine has an edge node's address here.
//
// It follows the servers' DaemonSet. An uninstall takes the server's rights
// away before it stops, and only a watch that is already open then tells of the deletion.
type Successor struct {
	client                         kubernetes.Interface
	namespace, daemonSet, nodeName string
	deleting                       *mirror.Mirror[bool]
}

// NewSuccessor returns a Successor that knows nothing until it runs.
func NewSuccessor(client kubernetes.Interface, namespace, daemonSet, nodeName string) *Successor {
	deleting := func(set *appsv1.DaemonSet) bool { return set.DeletionTimestamp != nil }
	return &Successor{client, namespace, daemonSet, nodeName, mirror.New(client.AppsV1().DaemonSets(namespace), mirror.Named(daemonSet), deleting, func(string) {})}
}

// Run follows it until ctx ends.
func (s *Successor) Run(ctx context.Context) { s.deleting.Run(ctx) }

// None returns the reason why no intercepting server will follow on this node,
// or "" if one may. A refusal is no reason: an apiserver that is starting refuses too.
func (s *Successor) None(ctx context.Context) (reason string) {
	ctx, cancel := context.WithTimeout(ctx, successorTimeout)
	defer cancel()
	set, err := s.client.AppsV1().DaemonSets(s.namespace).Get(ctx, s.daemonSet, metav1.GetOptions{})
	deleting, exists := s.deleting.Get(s.namespace + "/" + s.daemonSet)
	switch {
	case apierrors.IsNotFound(err), err == nil && set.DeletionTimestamp != nil, err != nil && s.deleting.HasSynced() && (deleting || !exists):
		return "the DaemonSet was deleted"
	case err != nil:
		return ""
	case s.namespaceEnds(ctx):
		return "the namespace is being deleted"
	}
	return s.deselected(ctx, &corev1.Pod{Spec: set.Spec.Template.Spec})
}

// namespaceEnds matters because pods are the first of a namespace's objects to go.
func (s *Successor) namespaceEnds(ctx context.Context) bool {
	namespace, err := s.client.CoreV1().Namespaces().Get(ctx, s.namespace, metav1.GetOptions{})
	return err == nil && namespace.DeletionTimestamp != nil
}

func (s *Successor) deselected(ctx context.Context, pod *corev1.Pod) (reason string) {
	if slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return slices.Contains(c.Args, "--intercept=false") }) {
		return "the next server will not intercept"
	}
	nodes, err := s.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{FieldSelector: mirror.Named(s.nodeName).Fields})
	if err != nil {
		return ""
	}
	if len(nodes.Items) == 0 {
		return "this Node was deleted"
	}
	if fits, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(&nodes.Items[0]); !fits {
		return "the DaemonSet no longer selects this Node"
	}
	tolerations := slices.Concat(pod.Spec.Tolerations, impliedTolerations())
	for _, taint := range nodes.Items[0].Spec.Taints {
		tolerates := func(t corev1.Toleration) bool { return t.ToleratesTaint(klog.FromContext(ctx), &taint, true) }
		if taint.Effect != corev1.TaintEffectPreferNoSchedule && !slices.ContainsFunc(tolerations, tolerates) {
			return "the DaemonSet does not tolerate this Node's taint " + taint.Key
		}
	}
	return ""
}

// impliedTolerations are those that every DaemonSet's pod on the host's network
// gets, whatever its template says.
func impliedTolerations() []corev1.Toleration {
	var implied []corev1.Toleration
	for effect, keys := range map[corev1.TaintEffect][]string{
		corev1.TaintEffectNoExecute: {corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable},
		corev1.TaintEffectNoSchedule: {
			corev1.TaintNodeUnschedulable, corev1.TaintNodeNetworkUnavailable,
			corev1.TaintNodeDiskPressure, corev1.TaintNodeMemoryPressure, corev1.TaintNodePIDPressure,
		},
	} {
		for _, key := range keys {
			implied = append(implied, corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists, Effect: effect})
		}
	}
	return implied
}
