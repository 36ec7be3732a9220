package check

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/internal/nodes"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/plugin/internal/apiserver"
	"culvert.dev/culvert/pkg/plugin/internal/install"
)

func (f *facts) gatherReplicas(ctx context.Context) (err error) {
	f.replicas, err = f.culvert.Replicas(ctx, install.State|install.Links)
	f.links = install.MergeLinks(f.replicas)
	return err
}

func (f *facts) replicaOn(node string) *install.Replica {
	if i := slices.IndexFunc(f.replicas, func(r *install.Replica) bool { return r.Node() == node }); i >= 0 {
		return f.replicas[i]
	}
	return nil
}

func (f *facts) judgeReplicas(v *verdict) string {
	hosts := slices.DeleteFunc(slices.Clone(f.all), func(node *corev1.Node) bool { return !apiserver.IsHost(node) || !f.culvert.OnHosts })
	for _, host := range hosts {
		if f.replicaOn(host.Name) == nil {
			f.judgeBareHost(v, host)
		}
	}
	if len(f.replicas) == 0 && len(hosts) == 0 {
		cause, fix := f.whyRefused(install.ServerName)
		if f.culvert.OnHosts && f.refusedPods[install.ServerName] == "" {
			cause, fix = "no node fits its DaemonSet", "label the apiservers' hosts "+nodes.ControlPlaneLabel+", or set the chart's server.nodeSelector"
		}
		v.fail("NoReplica", "", "there is no server: "+cause, fix)
	}

	var serving []string
	for _, replica := range f.replicas {
		if replica.Err == nil && replica.State.Problem == "" {
			serving = append(serving, replica.Node())
		}
	}
	for _, replica := range f.replicas {
		f.judgeReplica(v, replica, serving)
	}
	return "a server is ready on " + route.Enumerate(serving)
}

func (f *facts) judgeBareHost(v *verdict, host *corev1.Node) {
	// By name, an apiserver can use another host's replica.
	byName := slices.ContainsFunc(f.apiservers, func(a apiserver.Settings) bool { return a.Node == host.Name && a.Resolves() })
	needed := len(f.replicas) == 0 || !byName && (f.culvert.Intercepts() || f.culvert.ServesEgress())
	cause, fix := f.whyNoPod(&f.culvert.Server.Spec, "server", host)
	v.warnUnless(needed, v.failHost)("NoReplica", host.Name, "this control-plane host has no replica of the server: "+cause, fix)
}

func (f *facts) judgeReplica(v *verdict, replica *install.Replica, serving []string) {
	host, logs := replica.Node(), f.kubectl("logs", replica.Pod.Name)
	strangers := slices.DeleteFunc(slices.Clone(serving), func(other string) bool { return other == host || slices.Contains(replica.State.Peers, other) })
	switch {
	case !install.Running(replica.Pod):
		cause, fix := f.whyNotRunning(replica.Pod)
		v.failHost("ReplicaDown", host, "the server is down: "+cause, fix)
	case replica.Err != nil:
		v.warnUnless(!install.Ready(replica.Pod), v.failHost)("ReplicaSilent", host, fmt.Sprintf("the server gave no answer: %v", replica.Err),
			"check that its host is up, and that you may get pods/proxy in namespace "+f.culvert.Namespace)
	case replica.State.Problem != "":
		v.failHost("ReplicaNotReady", host, "the server is not ready: "+replica.State.Problem, "mend what it waits for, which a finding below may name; see "+logs)
	case len(strangers) > 0:
		v.failHost("ReplicasApart", host, "the server has no link to the one on "+route.Enumerate(strangers)+", and cannot reach the agents there",
			"open the link port, server.listen.link, between the servers' hosts; see "+logs)
	}
}
