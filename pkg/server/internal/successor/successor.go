// Package successor tells a stopping server whether another will take its place
// on this host. If so the interception rules should stay, so that callers fail
// at once instead of reaching whichever machine has an edge node's address here.
package successor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/kube"
)

const timeout = 2 * time.Second

// Due returns nil if the API confirms promptly that the DaemonSet will start an
// intercepting server on the node, and else the reason to doubt it.
func Due(ctx context.Context, client kubernetes.Interface, namespace, daemonSet, nodeName string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	set, err := client.AppsV1().DaemonSets(namespace).Get(ctx, daemonSet, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("reading the DaemonSet: %w", err)
	}
	if set.DeletionTimestamp != nil {
		return errors.New("the DaemonSet is being deleted")
	}
	pod := &corev1.Pod{Spec: set.Spec.Template.Spec}
	if slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return slices.Contains(c.Args, "--intercept=false") }) {
		return errors.New("the next server will not intercept")
	}

	nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{FieldSelector: kube.Named(nodeName).Fields})
	if err != nil {
		return fmt.Errorf("reading this Node: %w", err)
	}
	if len(nodes.Items) == 0 {
		return errors.New("this Node was deleted")
	}
	if fits, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(&nodes.Items[0]); !fits {
		return errors.New("the DaemonSet no longer selects this Node")
	}
	tolerations := slices.Concat(pod.Spec.Tolerations, impliedTolerations())
	for _, taint := range nodes.Items[0].Spec.Taints {
		tolerates := func(t corev1.Toleration) bool { return t.ToleratesTaint(klog.FromContext(ctx), &taint, true) }
		if taint.Effect != corev1.TaintEffectPreferNoSchedule && !slices.ContainsFunc(tolerations, tolerates) {
			return fmt.Errorf("the DaemonSet does not tolerate this Node's taint %s", taint.Key)
		}
	}
	return nil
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
