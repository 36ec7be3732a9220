package check

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/internal/nodeapi"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/plugin/internal/install"
)

func (f *facts) gatherReplicas(ctx context.Context) (err error) {
	f.replicas, err = f.culvert.Replicas(ctx, install.StatePage|install.LinksPage)
	f.links = install.MergeLinks(f.replicas)
	// One that gives no answer may yet be serving.
	f.noServer = err == nil && !slices.ContainsFunc(f.replicas, func(r *install.Replica) bool { return serves(r) || r.Err != nil && install.Ready(r.Pod) })
	return err
}

func serves(replica *install.Replica) bool { return replica.Err == nil && replica.State.Problem == "" }

func (f *facts) replicaOn(node string) *install.Replica {
	if i := slices.IndexFunc(f.replicas, func(r *install.Replica) bool { return r.Node() == node }); i >= 0 {
		return f.replicas[i]
	}
	return nil
}

func (f *facts) diagnoseReplicas(d *diagnosis) string {
	hosts := slices.DeleteFunc(slices.Clone(f.all), func(node *corev1.Node) bool { return !install.IsControlPlane(node) || !f.culvert.OnHosts })
	for _, host := range hosts {
		if f.replicaOn(host.Name) == nil {
			f.diagnoseHostWithoutServer(d, host)
		}
	}
	if len(f.replicas) == 0 && len(hosts) == 0 {
		f.diagnoseNoServer(d)
	}

	var serving []string
	for _, replica := range f.replicas {
		if serves(replica) {
			serving = append(serving, replica.Node())
		}
	}
	for _, replica := range f.replicas {
		f.diagnoseReplica(d, replica, serving)
		f.diagnoseCallers(d, replica)
	}
	return "a server is ready on " + route.Enumerate(serving)
}

func (f *facts) diagnoseNoServer(d *diagnosis) {
	wanted := !f.culvert.OnHosts || slices.ContainsFunc(f.all, func(node *corev1.Node) bool {
		cause, _ := f.whyExcluded(&f.culvert.Server.Spec, "server", node)
		return cause == ""
	})
	switch cause, fix := f.whyRefused(install.ServerName); {
	case !wanted:
		d.fail("NoReplica", "", "there is no server: no node fits its DaemonSet",
			"if the apiservers run on nodes, label those "+nodeapi.ControlPlaneLabel+"; if not, choose cloud nodes with the chart's server.nodeSelector")
	case f.podIsExpected(install.ServerName, f.culvert.Rollout):
		d.wait("", "the server's pod is still to be made")
	default:
		d.fail("NoReplica", "", "there is no server: "+cause, fix)
	}
}

func (f *facts) diagnoseHostWithoutServer(d *diagnosis, host *corev1.Node) {
	cause, fix := f.whyExcluded(&f.culvert.Server.Spec, "server", host)
	if cause == "" && f.podIsExpected(install.ServerName, f.culvert.Rollout) {
		d.wait(host.Name, "the server's pod is still to be made")
		d.noteCause("")
		return
	}
	if cause == "" {
		cause, fix = f.whyRefused(install.ServerName)
	}
	// By name, an apiserver that verifies kubelets can use another host's replica.
	byName := slices.ContainsFunc(f.apiservers, func(a install.APIServer) bool { return a.Node == host.Name && a.Resolves() && a.VerifiesKubelets })
	needed := len(f.replicas) == 0 || !byName && (f.culvert.Intercepts() || f.culvert.ServesEgress())
	d.warnUnless(needed, d.failHost)("NoReplica", host.Name, "this control-plane host has no replica of the server: "+cause, fix)
}

// diagnoseCallers finds scrapers that were never named, or that were set up before they had to be.
func (f *facts) diagnoseCallers(d *diagnosis, replica *install.Replica) {
	const lately = 10 * time.Minute
	if caller := replica.State.Unlisted; f.only == "" && f.now.Sub(caller.Time) < lately {
		d.warn("CallerNotListed", replica.Node(), fmt.Sprintf("the server refused %s port %d of %s, as that caller is not listed", caller.Source, caller.Port, caller.Host),
			"if it is yours, give it a token and the proxy as in docs/scrapers.md, or add its range to the chart's allowedSources."+caller.Door)
	}
}

// replicaIsStarting is true of one that does not serve yet, and has had little time.
func (f *facts) replicaIsStarting(replica *install.Replica) bool {
	if !install.Running(replica.Pod) {
		return f.podIsStarting(replica.Pod, time.Time{})
	}
	return !serves(replica) && !install.Ready(replica.Pod) && f.within(install.StartTime, install.StartedAt(replica.Pod))
}

func (f *facts) diagnoseReplica(d *diagnosis, replica *install.Replica, serving []string) {
	host, logs, state := replica.Node(), f.kubectl("logs", replica.Pod.Name), replica.State
	unlinkedPeers := slices.DeleteFunc(slices.Clone(serving), func(other string) bool { return other == host || slices.Contains(state.Peers, other) })
	awaitsCertificate := slices.ContainsFunc(f.csrs, func(r csr) bool { return r.role == "server" && r.node == host && f.needsPerson(r) }) ||
		slices.ContainsFunc(f.replicas, func(r *install.Replica) bool { return r.State.CAProblem != "" && !f.replicaIsStarting(r) })
	switch {
	case state.Problem != "" && awaitsCertificate:
		d.block("ReplicaNotReady", host, "the server is not ready until the certificates below are mended: "+state.Problem)
	case f.replicaIsStarting(replica):
		d.wait(host, strings.TrimSuffix("the server is still starting: "+state.Problem, ": "))
	case !install.Running(replica.Pod):
		cause, fix := f.whyNotRunning(replica.Pod)
		d.fail("ReplicaDown", host, "the server is down: "+cause, fix)
	case replica.Err != nil:
		d.warnUnless(!install.Ready(replica.Pod), d.failHost)("ReplicaSilent", host, fmt.Sprintf("the server gave no answer: %v", replica.Err),
			"check that its host is up, and that you may get pods/proxy, and create tokens of ServiceAccount "+install.StatusAccount+", in namespace "+f.culvert.Namespace)
		return
	case state.Problem != "" && state.Problem == state.RulesProblem:
		d.block("ReplicaNotReady", host, "the server is not ready until the rules below are mended")
	case state.Problem != "":
		d.fail("ReplicaNotReady", host, "the server is not ready: "+state.Problem, cmp.Or(f.movePort("server", state.Problem), "mend what it waits for; see "+logs))
	case len(unlinkedPeers) == 0:
		return
	case f.within(settleTime, f.lastServerStart()):
		d.wait(host, "the server is still linking to the one on "+route.Enumerate(unlinkedPeers))
	default:
		d.fail("ReplicasApart", host, "the server has no link to the one on "+route.Enumerate(unlinkedPeers)+", and cannot reach the agents there",
			"open the link port, server.listen.link, between the servers' hosts; see "+logs)
	}
	d.noteCause("") // Any node may be reached through this host.
}
