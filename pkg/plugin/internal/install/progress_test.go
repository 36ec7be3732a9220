package install

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestProgressOnANode(t *testing.T) {
	now := time.Now()
	// pod takes words for how it fares.
	pod := func(version string, age time.Duration, fares string) *corev1.Pod {
		made := metav1.NewTime(now.Add(-age))
		p := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: version, CreationTimestamp: made}}
		p.Spec.Containers = []corev1.Container{{Image: "registry:5000/agent:" + version}}
		for word := range strings.FieldsSeq(fares) {
			switch word {
			case "runs":
				p.Status.Phase = corev1.PodRunning
				p.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: made}}}}
			case "ready":
				p.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
			case "stopping":
				p.DeletionTimestamp = &made
			default:
				p.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: word}}}}
			}
		}
		return p
	}
	old := pod("1", time.Hour, "runs ready")
	for name, c := range map[string]struct {
		pods    []*corev1.Pod
		offline bool
		want    string
	}{
		"not yet reached":         {[]*corev1.Pod{old}, false, "1 Behind false"},
		"starting":                {[]*corev1.Pod{pod("2", time.Second, "runs"), old}, false, "1 Starting true"},
		"a slow pull":             {[]*corev1.Pod{old, pod("2", time.Minute, "")}, false, "1 Starting true"},
		"an endless one":          {[]*corev1.Pod{old, pod("2", 5*time.Minute, "")}, false, "1 Stuck true pod 2 has not started"},
		"no image":                {[]*corev1.Pod{old, pod("2", time.Second, "ErrImagePull")}, false, "1 Stuck true pod 2 cannot get its image"},
		"no link":                 {[]*corev1.Pod{old, pod("2", time.Minute, "runs")}, false, "1 Stuck true pod 2 runs, but does not become ready; see kubectl -n ns logs 2"},
		"no old pod":              {[]*corev1.Pod{pod("2", time.Second, "ErrImagePull")}, false, "2 Stuck false"},
		"the old pod drains":      {[]*corev1.Pod{pod("1", time.Hour, "runs ready stopping"), pod("2", time.Minute, "runs ready")}, false, "2 Current false"},
		"rolled back":             {[]*corev1.Pod{pod("2", time.Hour, "runs ready"), pod("3", time.Minute, "ErrImagePull stopping")}, false, "2 Current false"},
		"offline":                 {[]*corev1.Pod{pod("2", time.Minute, ""), pod("1", time.Hour, "runs stopping")}, true, "1 Offline false"},
		"offline, but up to date": {[]*corev1.Pod{pod("2", time.Hour, "runs")}, true, "2 Current false"},
	} {
		p := (&Installation{Namespace: "ns"}).progressOn(c.pods, "2", c.offline, now)
		if got := fmt.Sprintln(p.Version, p.State, p.OldServes, p.Reason); !strings.HasPrefix(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
