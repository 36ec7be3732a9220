package check

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/ports"
	"culvert.dev/culvert/pkg/plugin/internal/install"
)

const reinstall = `run "helm upgrade" with your values, which restores it`

func (f *facts) gatherInstallation(ctx context.Context) error {
	agents, err := f.client.DaemonSets.In(f.culvert.Namespace).Get(ctx, install.AgentName)
	if err != nil {
		return err
	}
	if agents != nil {
		f.agentTemplate, f.agentRollout = &agents.Spec.Template.Spec, install.DaemonSetRollout(agents)
		f.agentLabels, f.agentFlags = agents.Spec.Template.Labels, install.ContainerFlags(f.agentTemplate, "agent")
	}
	if f.culvert.Rollout.Pending || f.agentRollout.Pending {
		if f.rollout, err = f.culvert.Progress(ctx, f.all, f.only); err != nil {
			return err
		}
	}
	if err := f.gatherPorts(ctx); err != nil {
		return err
	}
	f.refusedPods = map[string]*corev1.Event{}
	return f.client.Events.In(f.culvert.Namespace).Each(ctx, metav1.ListOptions{FieldSelector: "reason=FailedCreate"}, func(event *corev1.Event) {
		// The namespace may have other workloads. A Deployment's Events are on its ReplicaSets.
		name := event.InvolvedObject.Name
		if strings.HasPrefix(name, install.ServerName+"-") {
			name = install.ServerName
		}
		if other := f.refusedPods[name]; (name == install.AgentName || name == install.ServerName) && (other == nil || other.LastTimestamp.Before(&event.LastTimestamp)) {
			f.refusedPods[name] = event
		}
	})
}

func (f *facts) gatherPorts(ctx context.Context) error {
	name := configMapOf(&f.culvert.Server.Spec, "ports")
	if name == "" {
		return nil
	}
	list, err := f.client.ConfigMaps.In(f.culvert.Namespace).Get(ctx, name)
	if list != nil {
		f.ports, _ = ports.Parse(list.Data, f.kubeletPort()) // The server logs a bad entry.
	}
	return err
}

func (f *facts) kubeletPort() uint16 { return f.culvert.Flags.Port("kubelet-port", 10250) }

// configMapOf names the ConfigMap in a pod's volume, if there is one.
func configMapOf(pod *corev1.PodSpec, volume string) string {
	for _, v := range pod.Volumes {
		if v.Name == volume && v.ConfigMap != nil {
			return v.ConfigMap.Name
		}
	}
	return ""
}

func (f *facts) diagnoseInstallation(d *diagnosis) string {
	if f.agentTemplate == nil {
		d.warn("NoAgentDaemonSet", "", "DaemonSet "+install.AgentName+" is missing", reinstall)
	}
	f.diagnoseStaleConditions(d)
	f.diagnoseMemory(d)
	f.diagnoseRollout(d)
	return fmt.Sprintf("Culvert %s is in namespace %s", f.culvert.ImageTag(), f.culvert.Namespace)
}
