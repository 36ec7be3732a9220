package install

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// How long each stage of a start may take before it counts as a fault. One that
// names its fault, as a failed pull or a refused pod does, counts at once.
const (
	// PullTime is for a pod to get its volumes and its image, or a rollout to reach every node.
	PullTime = 2 * time.Minute
	// StartTime is for a controller to make a pod, a server to be elected and signed, or an agent to retry.
	StartTime = 45 * time.Second
)

// Fault is what a pod's status names as the reason why it does not run.
type Fault struct {
	// Cause is empty if it names none.
	Cause   string
	NoImage bool
	// Container, if one has failed, logged LastLine.
	Container, LastLine string
}

// FaultOf reads a pod's status.
func FaultOf(pod *corev1.Pod) Fault {
	name := "pod " + pod.Name
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		ended := c.State.Terminated
		if ended == nil && c.State.Running == nil {
			ended = c.LastTerminationState.Terminated
		}
		switch {
		case c.State.Waiting != nil && strings.Contains(c.State.Waiting.Reason, "Image"):
			return Fault{Cause: fmt.Sprintf("%s cannot get its image (%s): %s", name, c.State.Waiting.Reason, terminal.Shorten(c.State.Waiting.Message, 300)), NoImage: true}
		case ended != nil && ended.ExitCode != 0:
			log := strings.TrimSpace(ended.Message)
			log = log[strings.LastIndex(log, "\n")+1:]
			return Fault{Cause: fmt.Sprintf("%s ended with %s (exit code %d): %s", name, ended.Reason, ended.ExitCode, log), Container: c.Name, LastLine: log}
		case c.State.Waiting != nil && strings.HasSuffix(c.State.Waiting.Reason, "Error"):
			return Fault{Cause: fmt.Sprintf("%s cannot start (%s): %s", name, c.State.Waiting.Reason, c.State.Waiting.Message)}
		}
	}
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return Fault{Cause: name + " cannot be scheduled: " + condition.Message}
		}
	}
	return Fault{}
}

// StartedAt is zero for a container that has been restarted, since that is no fresh start.
func StartedAt(pod *corev1.Pod) time.Time {
	if pod == nil || len(pod.Status.ContainerStatuses) == 0 {
		return time.Time{}
	}
	if c := pod.Status.ContainerStatuses[0]; c.State.Running != nil && c.RestartCount == 0 {
		return c.State.Running.StartedAt.Time
	}
	return time.Time{}
}
