package cluster

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"culvert.dev/culvert/test/testkit"
)

func TestOnlyAHostsBestPodsAreLabelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		pods := client.CoreV1().Pods("ns")
		var refuseNew atomic.Bool
		client.PrependReactor("patch", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
			return refuseNew.Load() && action.(clienttesting.PatchAction).GetName() == "new", nil, errors.New("refused")
		})
		go LabelServing(t.Context(), pods, "host")
		synctest.Wait()

		create := func(name string) {
			set, err := labels.ConvertSelectorToLabelsMap(serverLabels)
			testkit.Check(t, err)
			_, err = pods.Create(t.Context(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: set}}, metav1.CreateOptions{})
			testkit.Check(t, err)
		}
		set := func(name string, isReady corev1.ConditionStatus, stopping *metav1.Time) {
			pod, err := pods.Get(t.Context(), name, metav1.GetOptions{})
			testkit.Check(t, err)
			pod.Status.Conditions, pod.DeletionTimestamp = []corev1.PodCondition{{Type: corev1.PodReady, Status: isReady}}, stopping
			_, err = pods.Update(t.Context(), pod, metav1.UpdateOptions{})
			testkit.Check(t, err)
		}
		for _, step := range []struct {
			what, want string
			change     func()
		}{
			{"the only pod is unready, and other replicas must find it", "old", func() { create("old") }},
			{"it is ready", "old", func() { set("old", corev1.ConditionTrue, nil) }},
			{"a new pod starts", "old", func() { create("new") }},
			{"the old one stops first", "old", func() { set("old", corev1.ConditionTrue, new(metav1.Now())) }},
			{"the new one is ready, but cannot be labelled", "old", func() { refuseNew.Store(true); set("new", corev1.ConditionTrue, nil) }},
			{"it can be", "new", func() { refuseNew.Store(false); time.Sleep(labelRetry) }},
			{"a third is ready", "new third", func() { create("third"); synctest.Wait(); set("third", corev1.ConditionTrue, nil) }},
			{"the third crashes", "new", func() { set("third", corev1.ConditionFalse, nil) }},
		} {
			step.change()
			synctest.Wait()
			list, err := pods.List(t.Context(), metav1.ListOptions{LabelSelector: ServingLabel + "=true"})
			testkit.Check(t, err)
			var names []string
			for _, pod := range list.Items {
				names = append(names, pod.Name)
			}
			if got := strings.Join(names, " "); got != step.want {
				t.Fatalf("%s: the label is on %q, want %q", step.what, got, step.want)
			}
		}
	})
}
