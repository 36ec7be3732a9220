package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"text/tabwriter"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// rolloutRow is the nodes on which a rollout has come equally far. Scripts read its JSON, so fields are added and never changed.
type rolloutRow struct {
	Part    string   `json:"part"`
	Version string   `json:"version"`
	Wanted  string   `json:"wanted"`
	State   string   `json:"state"`
	Nodes   []string `json:"nodes"`
	// Reason is that of the first node.
	Reason string `json:"reason,omitempty"`
}

// rollout returns nothing if none is under way, or the user asked for certain nodes.
func (v *statusView) rollout(ctx context.Context, all []*corev1.Node) []rolloutRow {
	if len(v.names) > 0 || v.selector != "" {
		return nil
	}
	progress, err := v.culvert.Progress(ctx, all, "")
	if err != nil {
		terminal.Warn(v.ErrOut, "the rollout is not known: %v", err)
	}
	return groupProgress(progress)
}

func groupProgress(progress []install.Progress) (rows []rolloutRow) {
	for _, p := range progress {
		version := terminal.Line(p.Version)
		i := slices.IndexFunc(rows, func(r rolloutRow) bool { return r.Part == p.Part && r.Version == version && r.State == p.State })
		if i < 0 {
			i, rows = len(rows), append(rows, rolloutRow{p.Part, version, terminal.Line(p.Wanted), p.State, nil, terminal.Line(p.Reason)})
		}
		rows[i].Nodes = append(rows[i].Nodes, p.Node)
	}
	return rows
}

func (p *statusPrinter) rolloutTable(rows []rolloutRow) error {
	table := tabwriter.NewWriter(p.Out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\nROLLOUT\tVERSION\tWANTED\tSTATE\tCOUNT\tNODES\tREASON")
	for _, r := range rows {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%d\t%s\t%s\n", r.Part, r.Version, r.Wanted, r.State, len(r.Nodes), cmp.Or(nameAFew(r.Nodes), emptyCell), cmp.Or(r.Reason, emptyCell))
	}
	return table.Flush()
}
