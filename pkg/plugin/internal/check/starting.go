package check

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// settleTime is for a probe, kube-proxy or another replica to notice.
const settleTime = 15 * time.Second

// within allows for this machine's clock being a little off either way.
func (f *facts) within(limit time.Duration, of time.Time) bool { return f.now.Sub(of).Abs() < limit }

// awaited says what is still starting. It is empty if nothing is, or if a part has failed to start.
func (r *Report) awaited() string {
	i := slices.IndexFunc(r.Findings, func(f Finding) bool { return f.Status == starting })
	if i < 0 || r.has(failed, "installation", "replicas", "certificates", "agents") {
		return ""
	}
	return terminal.Shorten(strings.TrimPrefix(r.Findings[i].Node+": "+r.Findings[i].Message, ": "), 66)
}

func (f *facts) rollingOut(r install.Rollout) bool {
	return r.Pending && f.within(install.PullTime, r.Applied)
}

// podIsExpected is true while a workload's controller may just not have got to a pod yet.
func (f *facts) podIsExpected(workload string, rollout install.Rollout) bool {
	refusal := f.refusedPods[workload]
	// A new namespace's quota and service accounts take a moment to count.
	refused := refusal != nil && f.within(install.StartTime, refusal.LastTimestamp.Time) &&
		!containsAny(refusal.Message, "status unknown for quota", "error looking up service account")
	return !refused && f.within(install.StartTime, rollout.Changed)
}

// podIsStarting takes a pod for which install.Running is false, and since when nothing has held it up.
func (f *facts) podIsStarting(pod *corev1.Pod, since time.Time) bool {
	if pod.DeletionTimestamp != nil {
		return f.within(install.StartTime, pod.DeletionTimestamp.Time)
	}
	cause, _ := f.podFault(pod)
	return cause == "" && f.within(install.PullTime, install.Latest(pod.CreationTimestamp.Time, since))
}

// lastServerStart is when a server last started or became ready.
func (f *facts) lastServerStart() (latest time.Time) {
	for _, replica := range f.replicas {
		latest = install.Latest(latest, install.StartedAt(replica.Pod))
		for _, condition := range replica.Pod.Status.Conditions {
			if condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue {
				latest = install.Latest(latest, condition.LastTransitionTime.Time)
			}
		}
	}
	return latest
}

// agentIsLinking is true of an agent that has had little time, and has met no obstacle in it.
func (f *facts) agentIsLinking(pod *corev1.Pod, event install.AgentEvent) bool {
	since := install.Latest(install.StartedAt(pod), f.lastServerStart())
	// An agent reports its last attempt, which may have come before the server did.
	stuck := event.Time.After(since.Add(settleTime/2)) && !containsAny(event.Message, "waiting for", "no certificate yet")
	return f.within(install.StartTime, since) && !stuck
}

func containsAny(text string, parts ...string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}
