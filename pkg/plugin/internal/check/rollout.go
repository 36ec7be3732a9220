package check

import (
	"cmp"
	"fmt"
	"slices"

	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// diagnoseRollout explains no other failure, as the old pods serve meanwhile.
// A node without an old pod that serves is left to the later steps.
func (f *facts) diagnoseRollout(d *diagnosis) {
	stuck := f.diagnoseStuck(d, "server", install.ServerName, f.culvert.Rollout)
	if f.diagnoseStuck(d, "agent", install.AgentName, f.agentRollout) || stuck {
		return
	}
	if f.rollingOut(f.culvert.Rollout) || f.only == "" && f.rollingOut(f.agentRollout) {
		d.add(starting, "Starting", "", "Culvert "+f.culvert.ImageTag()+" is still being rolled out", "")
	}
}

func (f *facts) diagnoseStuck(d *diagnosis, part, workload string, rollout install.Rollout) (stuck bool) {
	var nodes []string
	var cause, fix string
	oldServes := false
	for _, p := range f.rollout {
		awaitsApproval := func(r csr) bool { return r.role == part && r.node == p.Node && r.denial == "" && f.needsPerson(r) }
		oldServes = oldServes || p.Part == part && (p.State == install.Current || p.State == install.Behind)
		if p.Part == part && p.State == install.Stuck && p.OldServes && !slices.ContainsFunc(f.csrs, awaitsApproval) {
			nodes, cause = append(nodes, p.Node), cmp.Or(cause, p.Reason)
		}
	}
	switch refusal := f.refusedPods[workload]; {
	case len(nodes) > 0:
		cause, fix = fmt.Sprintf("the new %s does not work on %s, where the old one still serves: %s", part, route.Enumerate(nodes), cause), "mend that cause"
	case rollout.Pending && oldServes && refusal != nil && !refusal.LastTimestamp.Time.Before(rollout.Applied):
		cause, fix = f.whyRefused(workload)
		cause = fmt.Sprintf("no new %s's pod is made, and the old ones still serve: %s", part, cause)
	default:
		return false
	}
	back := "apply the former manifests"
	if f.culvert.Release != "" {
		back = "run " + terminal.Command("helm", "rollback", f.culvert.Release, "-n", f.culvert.Namespace)
	}
	d.add(failed, "RolloutStuck", "", cause, fix+"; or, to go back, "+back)
	return true
}
