package check

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/plugin/internal/api"
	"culvert.dev/culvert/pkg/plugin/internal/install"
)

const reinstall = `run "helm upgrade" with your values, which restores it`

func (f *facts) gatherInstallation(ctx context.Context) error {
	agents, err := f.client.DaemonSets(f.culvert.Namespace).Get(ctx, install.AgentName)
	if err != nil {
		return err
	}
	if agents != nil {
		f.agentTemplate = &agents.Spec.Template.Spec
	}
	f.refusedPods = map[string]string{}
	return f.client.Events(f.culvert.Namespace).Each(ctx, api.Selection{Fields: "reason=FailedCreate"}, func(event *corev1.Event) {
		// The namespace may have other workloads. A Deployment's Events are on its ReplicaSets.
		if name := event.InvolvedObject.Name; name == install.AgentName {
			f.refusedPods[install.AgentName] = event.Message
		} else if name == install.ServerName || strings.HasPrefix(name, install.ServerName+"-") {
			f.refusedPods[install.ServerName] = event.Message
		}
	})
}

func (f *facts) judgeInstallation(v *verdict) string {
	if f.agentTemplate == nil {
		v.warn("NoAgentDaemonSet", "", "DaemonSet "+install.AgentName+" is missing", reinstall)
	}
	return fmt.Sprintf("Culvert %s is in namespace %s", f.culvert.ImageTag(), f.culvert.Namespace)
}
