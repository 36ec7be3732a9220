// Package check walks the path from the apiserver to each kubelet, and names
// what is wrong on it and how to mend that. It changes nothing, and needs no
// part of Culvert to be running.
//
// Every step gathers its facts before any is judged, so that an early step can
// use what the real requests showed. Judging does no I/O.
package check

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/internal/members"
	"culvert.dev/culvert/pkg/internal/overview"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/plugin/internal/api"
	"culvert.dev/culvert/pkg/plugin/internal/apiserver"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// A step is one stretch of the path.
type step struct {
	name string
	// gather may be nil. If it fails, the step is not judged.
	gather func(*facts, context.Context) error
	// judge adds findings, and returns the line to show if there are none.
	judge func(*facts, *verdict) string
}

func (f *facts) path() []step {
	steps := []step{
		{"installation", (*facts).gatherInstallation, (*facts).judgeInstallation},
		{"replicas", (*facts).gatherReplicas, (*facts).judgeReplicas},
		{"certificates", (*facts).gatherCertificates, (*facts).judgeCertificates},
		{"nodes", nil, (*facts).judgeNodes},
		{"agents", (*facts).gatherAgents, (*facts).judgeAgents},
		{"apiserver", (*facts).gatherAPIServers, (*facts).judgeAPIServers},
		{"dns", (*facts).gatherDNS, (*facts).judgeDNS},
		{"rules", nil, (*facts).judgeRules},
		{"request", (*facts).gatherRequests, (*facts).judgeRequests},
	}
	if f.culvert.TakesMembers() && f.only == "" {
		steps = append(steps, step{"members", (*facts).gatherMembers, (*facts).judgeMembers})
	}
	return steps
}

// facts is all that is known of the cluster. What could not be read stays zero.
type facts struct {
	client   *api.Client
	progress *terminal.Progress
	culvert  *install.Installation
	now      time.Time

	// only is the node that was asked about, if one was, and scope the nodes to judge.
	only       string
	all, scope []*corev1.Node
	table      *route.Table

	agentTemplate *corev1.PodSpec
	refusedPods   map[string]string // by workload: why its controller cannot make pods
	replicas      []*install.Replica
	links         map[string]overview.Link // nil if no replica answered
	info          map[string]string
	csrs          []csr
	agentPods     map[string]*corev1.Pod
	complaints    map[string]install.Complaint
	apiservers    []apiserver.Settings
	lockouts      []lockout
	services      map[string][]string // the addresses of Culvert's Services
	requests      map[string]error    // by node, for those that were tried
	gaveUp        bool
	members       []members.MemberCluster
}

// Run checks one node, or all if node is empty. It returns an error only if it could not look.
func Run(ctx context.Context, client *api.Client, namespace, node string, progress *terminal.Progress) (*Report, error) {
	progress.Begin("Looking for Culvert", 0)
	culvert, err := install.Find(ctx, client, namespace)
	if errors.Is(err, install.ErrNotInstalled) {
		v := &verdict{step: "installation"}
		v.fail("NotInstalled", "", err.Error(), "install the chart with helm, or name Culvert's namespace with -n")
		return v.report(), nil
	}
	if err != nil {
		return nil, err
	}
	progress.Begin("Reading the nodes", 0)
	all, err := client.ListNodes(ctx, "")
	if err != nil {
		return nil, err
	}
	f := &facts{client: client, progress: progress, culvert: culvert, now: time.Now(), only: node}
	if f.setNodes(all); len(f.scope) == 0 && node != "" {
		return nil, fmt.Errorf("no node is named %q; see kubectl get nodes", node)
	}
	unread := map[string]error{}
	for _, s := range f.path() {
		if s.gather != nil {
			progress.Begin("Checking: "+s.name, 0)
			unread[s.name] = s.gather(f, ctx)
		}
	}
	return f.judge(unread), ctx.Err()
}

func (f *facts) judge(unread map[string]error) *Report {
	v := &verdict{}
	for _, s := range f.path() {
		v.step = s.name
		if err := unread[s.name]; err != nil {
			// Without a single request, passing would say nothing.
			v.warnUnless(errors.Is(err, errCannotAsk), v.fail)("NotChecked", "", "not checked: "+err.Error(), "try again, as a cluster administrator")
			continue
		}
		summary := s.judge(f, v)
		if !slices.ContainsFunc(v.findings, func(finding Finding) bool { return finding.Step == s.name }) {
			v.add(passed, "", "", summary, "")
		}
	}
	return v.report()
}

// inScope reports whether a node was asked about.
func (f *facts) inScope(node string) bool { return f.only == "" || f.only == node }

func (f *facts) isEdge(node string) bool {
	described := f.table.Node(node)
	return described != nil && described.Edge
}

// kubectl returns a command for Culvert's namespace.
func (f *facts) kubectl(words ...string) string {
	return terminal.Command(append([]string{"kubectl", "-n", f.culvert.Namespace}, words...)...)
}
