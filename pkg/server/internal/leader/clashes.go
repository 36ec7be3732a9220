package leader

import (
	"context"
	"fmt"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/report"
)

// Clashes returns the duty that reports each address clash once, in the log and
// as an Event on the first edge node concerned. It logs a clash of ranges too.
func (p *Publisher) Clashes(reporter *report.Reporter) func(context.Context) {
	return func(ctx context.Context) {
		reported := map[string]bool{}
		var settled *cluster.View
		var rangeProblem string
		p.keep(ctx, "address clashes", func(view *cluster.View) error {
			if view == settled {
				return nil
			}
			settled = view
			if view.NodeRangeProblem != rangeProblem && view.NodeRangeProblem != "" {
				klog.FromContext(ctx).Info("The range of tunnel addresses does not suit this cluster", "cause", view.NodeRangeProblem)
			}
			rangeProblem = view.NodeRangeProblem
			standing := map[string]bool{}
			for _, clash := range view.Table.Clashes() {
				message := describe(clash)
				if standing[message] = reported[message]; standing[message] {
					continue
				}
				if standing[message] = reporter.Clash(view.Table.Node(clash.Edge[0]), message); standing[message] {
					klog.FromContext(ctx).Info("Nodes share an address", "clash", message)
				} else {
					settled = nil // Throttled: its turn will come.
				}
			}
			reported = standing
			return nil
		})
	}
}

func describe(clash route.Clash) string {
	if len(clash.Cloud) > 0 && clash.Refused {
		return fmt.Sprintf("%s is the address of edge node %s, and is refused while %s, which is newer and not labelled, has it too; label that as an edge node, or %s=true",
			clash.Address, route.Enumerate(clash.Edge), route.Enumerate(clash.Cloud), route.CloudLabel)
	}
	if len(clash.Cloud) > 0 {
		return fmt.Sprintf("%s is the address of cloud node %s, and reaches it; edge node %s reports it too, and can be reached only by name",
			clash.Address, route.Enumerate(clash.Cloud), route.Enumerate(clash.Edge))
	}
	return fmt.Sprintf("edge nodes %s share address %s, and can be reached only by name", route.Enumerate(clash.Edge), clash.Address)
}
