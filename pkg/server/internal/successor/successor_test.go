package successor

import (
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
)

func TestDue(t *testing.T) {
	for want, change := range map[string]func(*appsv1.DaemonSet, *corev1.Node){
		"<nil>": func(d *appsv1.DaemonSet, n *corev1.Node) { // The host is cordoned, which stops no DaemonSet.
			d.Spec.Template.Spec.Tolerations[0].Key = "dedicated"
			n.Spec.Taints = append(n.Spec.Taints, corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule})
		},
		"not found":         func(d *appsv1.DaemonSet, _ *corev1.Node) { d.Name = "other" },
		"being deleted":     func(d *appsv1.DaemonSet, _ *corev1.Node) { d.DeletionTimestamp = new(metav1.Now()) },
		"no longer selects": func(_ *appsv1.DaemonSet, n *corev1.Node) { n.Labels = nil },
		"taint dedicated":   func(d *appsv1.DaemonSet, _ *corev1.Node) { d.Spec.Template.Spec.Tolerations = nil },
		"will not intercept": func(d *appsv1.DaemonSet, _ *corev1.Node) {
			d.Spec.Template.Spec.Containers = []corev1.Container{{Args: []string{"--intercept=false"}}}
		},
	} {
		role := map[string]string{"role": "control"}
		set := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "server"}}
		set.Spec.Template.Spec = corev1.PodSpec{NodeSelector: role, Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}}}
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "host", Labels: role}}
		node.Spec.Taints = []corev1.Taint{{Key: "dedicated", Effect: corev1.TaintEffectNoSchedule}}
		change(set, node)
		if got := fmt.Sprint(Due(t.Context(), fake.NewSimpleClientset(set, node), "ns", "server", "host")); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
