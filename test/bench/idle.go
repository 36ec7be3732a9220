package main

import (
	"context"
	"errors"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// measureIdle watches linked agents that have nothing to do, for as long as the
// other sections run. It counts all that the edge host sends and receives, the
// agent's traffic with the apiserver included.
func measureIdle(ctx context.Context, b *bench) ([]*report.Row, error) {
	const startUpTraffic = 5 * time.Second
	tunnels, err := b.startAll(ctx, testbed.Path{})
	if err != nil {
		return nil, err
	}
	defer tunnels.close()
	b.settled()

	memory := report.NewRow("Idle agent: resident memory", "MiB", report.AtMost(1, konnectivity))
	private := report.NewRow("Idle agent: the same without its program file", "MiB")
	traffic := report.NewRow("Idle agent: IPv4 packets, both ways", "MB a day", report.AtMost(1))
	err = tunnels.together(func(t *tunnel) error {
		if err := testbed.Sleep(ctx, startUpTraffic); err != nil {
			return err
		}
		start := time.Now()
		before, beforeErr := t.Traffic()
		if err := testbed.Sleep(ctx, b.idle); err != nil {
			return err
		}
		<-b.foregroundDone
		after, afterErr := t.Traffic()
		traffic.Add(t.name, float64(after-before)/1e6/time.Since(start).Hours()*24)
		resident, residentErr := t.agent.Resident()
		memory.Add(t.name, mebibytes(resident))
		anonymous, anonymousErr := t.agent.Anonymous()
		private.Add(t.name, mebibytes(anonymous))
		// A tunnel that had lost its link would look cheap.
		return errors.Join(beforeErr, afterErr, residentErr, anonymousErr,
			tryShell(ctx, t, openLimit), b.profile(ctx, t, heapProfile, "heap idle")())
	})
	if err != nil {
		return nil, err
	}
	return []*report.Row{memory, private, traffic}, nil
}
