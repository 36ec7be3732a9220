package check

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

func later(by time.Duration) change { return func(f *facts) { f.now = f.now.Add(by) } }

func justInstalled(f *facts) {
	noServer(f)
	f.culvert.Rollout, f.agentRollout, f.agentPods = install.Rollout{Changed: f.now}, install.Rollout{Changed: f.now}, nil
}

// podsMade has the agent's pod wait for the ConfigMap that the server writes.
func podsMade(f *facts) {
	pending := func(node string) *corev1.Pod {
		pod := readyPod(node)
		pod.CreationTimestamp.Time, pod.Status = f.now, corev1.PodStatus{Phase: corev1.PodPending}
		return pod
	}
	justInstalled(f)
	f.replicas, f.agentPods = []*install.Replica{{Pod: pending("cp"), Err: errors.New("it is not running")}}, map[string]*corev1.Pod{"shop": pending("shop")}
	source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: install.APIServerName}}
	f.agentTemplate.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{ConfigMap: source}}}
}

func start(f *facts, pod *corev1.Pod) {
	running := &corev1.ContainerStateRunning{}
	running.StartedAt.Time = f.now
	pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, ContainerStatuses: []corev1.ContainerStatus{{State: corev1.ContainerState{Running: running}}}}
}

func TestAStartIsAwaitedAndAFaultIsNot(t *testing.T) {
	serverRuns := func(f *facts) {
		start(f, f.replicas[0].Pod)
		f.replicas[0].Err, f.replicas[0].State = nil, statusapi.Replica{Problem: "no certificate yet", RulesProblem: "not yet written"}
	}
	agentRuns := func(f *facts) { unlink(f); start(f, f.agentPods["shop"]) }
	noImage := func(f *facts) {
		f.replicas[0].Pod.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ErrImagePull"}}}}
	}
	upgrading := func(f *facts) { f.culvert.Rollout = install.Rollout{Pending: true, Applied: f.now} }
	stuck := func(part, node string) change {
		return func(f *facts) {
			f.culvert.Release = "edge"
			f.rollout = append(f.rollout, install.Progress{Part: part, Node: node, State: install.Stuck, Reason: "no image", OldServes: true})
		}
	}
	const both, server, agent = "starting Starting cp, starting Starting shop", "starting Starting cp", "starting Starting shop"
	for name, s := range map[string]scenario{
		"no pods yet":           {[]change{justInstalled}, both, []string{"!controller"}},
		"and none a while on":   {[]change{justInstalled, later(time.Minute)}, "failed NoReplica cp", []string{"kube-controller-manager"}},
		"a quota not yet known": {[]change{justInstalled, refusePods("status unknown for quota: critical")}, both, nil},
		"Pod Security":          {[]change{justInstalled, refusePods("violates PodSecurity")}, "failed NoReplica cp", []string{"enforce=privileged"}},
		"no NET_ADMIN at the edge": {[]change{unlink, func(f *facts) {
			f.agentPods, f.refusedPods = nil, map[string]*corev1.Event{install.AgentName: {Message: "denied: NET_ADMIN is not allowed"}}
		}}, "failed NoAgentPod shop", []string{"link.loadBBR to false"}},
		"pods that are pulled": {[]change{podsMade}, server, []string{"waits for a server to write ConfigMap culvert-apiserver"}},
		"a pull that fails":    {[]change{podsMade, noImage}, "failed ReplicaDown cp", []string{"waits for a server to write"}},
		"a server that starts": {[]change{podsMade, serverRuns}, server, nil},
		"one that never writes the ConfigMap": {[]change{podsMade, later(time.Hour), func(f *facts) {
			whole := healthy(t)
			f.replicas, f.info, f.links, f.noServer = whole.replicas, whole.info, map[string]statusapi.Link{}, false
		}}, "failed NoAPIServerConfigMap ", nil},
		"a server's CSR that needs a person": {[]change{podsMade, serverRuns, flag("approval", "manual"), func(f *facts) { f.csrs = []csr{{role: "server", node: "cp"}} }},
			"failed CSRPending cp", nil},
		"an agent that links":            {[]change{agentRuns}, agent, nil},
		"that waits for its certificate": {[]change{agentRuns, later(12 * time.Second), agentReports(statusapi.CannotLink, "no certificate yet")}, agent, nil},
		"that meets a firewall":          {[]change{agentRuns, later(12 * time.Second), agentReports(statusapi.CannotDial, "i/o timeout")}, "failed CannotDial shop", nil},
		"that stays silent":              {[]change{agentRuns, later(time.Minute)}, "failed AgentSilent shop", nil},
		"that missed the former server":  {[]change{agentReports(statusapi.CannotDial, "refused"), func(f *facts) { start(f, f.replicas[0].Pod) }}, agent, nil},
		"an upgrade":                     {[]change{upgrading}, "starting Starting ", nil},
		"one that is stuck": {[]change{upgrading, stuck("server", "cp"), stuck("agent", "shop")}, "failed RolloutStuck , failed RolloutStuck ",
			[]string{"new agent does not work on shop, where the old one still serves: no image", "helm rollback edge -n tunnel"}},
		"one that waits for a person": {[]change{stuck("agent", "shop"), flag("approval", "manual"), func(f *facts) { f.csrs = []csr{{role: "agent", node: "shop"}} }},
			"failed CSRPending shop", nil},
		"one whose pods are refused": {[]change{upgrading, func(f *facts) {
			f.rollout = []install.Progress{{Part: "server", Node: "cp", State: install.Behind}}
			f.refusedPods = map[string]*corev1.Event{install.ServerName: {Message: "exceeded quota: pods", LastTimestamp: metav1.NewTime(f.now)}}
		}}, "failed RolloutStuck ", []string{"raise that quota", "former manifests"}},
		"one that an offline node holds": {[]change{upgrading, later(time.Hour)}, "", nil},
	} {
		t.Run(name, func(t *testing.T) {
			report := s.run(t)
			if awaited := report.awaited() != ""; awaited != report.has(starting) || report.OK != (s.causes == "") {
				t.Errorf("awaited is %v, and the error %v", awaited, report.Err())
			}
		})
	}
}

func TestRunLooksAgainWhileCulvertStarts(t *testing.T) {
	for wait, want := range map[time.Duration]string{0: "still starting; check again in a moment", time.Minute: "the check failed"} {
		var looks atomic.Int32
		client := fakeAPIServer(t, func(w http.ResponseWriter, r *http.Request) {
			list := func(version, kind, items string) {
				fmt.Fprintf(w, `{"apiVersion": %q, "kind": "%sList", "items": [%s]}`, version, kind, items)
			}
			switch name := path.Base(r.URL.Path); name {
			case "daemonsets":
				list("apps/v1", "DaemonSet", "")
			case "deployments":
				// At the second look, its controller has had an hour.
				written := time.Now().Add(-time.Duration(looks.Add(1)-1) * time.Hour).Format(time.RFC3339)
				list("apps/v1", "Deployment", `{"metadata": {"namespace": "tunnel", "managedFields": [{"time": "`+written+`"}]},
					"spec": {"template": {"spec": {"containers": [{"args": ["--members"]}]}}}}`)
			case "nodes", "pods", "events":
				list("v1", map[string]string{"nodes": "Node", "pods": "Pod", "events": "Event"}[name], "")
			default:
				http.NotFound(w, r)
			}
		})
		progress := terminal.StartProgress(io.Discard)
		report, err := Run(t.Context(), client, Options{Wait: wait}, progress)
		if progress.Stop(); err != nil || fmt.Sprint(report.Err()) != want {
			t.Errorf("waiting %s: got %+v and %v", wait, report, err)
		}
	}
}
