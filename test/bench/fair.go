package main

import (
	"context"
	"fmt"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// measureFairness is how a copy shares a line with a site's other traffic.
func measureFairness(queue time.Duration) func(context.Context, *bench) ([]*report.Row, error) {
	path := cellularPath()
	path.LossPercent, path.Queue = 0, queue
	label := fmt.Sprintf("10 Mbit/s, 80 ms, queue of %d ms", queue.Milliseconds())
	return func(ctx context.Context, b *bench) ([]*report.Row, error) {
		var all []*report.Row
		rows := map[direction]shareRows{}
		for _, d := range directions() {
			title := fmt.Sprintf("A copy and a plain cubic transfer %s, %s: ", d, label)
			r := shareRows{
				tunnelled: report.NewRow(title+"the copy", "% of the link", report.AtLeast(30)),
				plain:     report.NewRow(title+"the transfer", "% of the link", report.AtLeast(30)),
			}
			rows[d], all = r, append(all, r.tunnelled, r.plain)
		}
		return all, b.bothWaysAtOnce(ctx, path, func(t *tunnel, d direction) error { return rows[d].fill(ctx, t, d, path, b.fewRounds()) })
	}
}

type shareRows struct{ tunnelled, plain *report.Row }

func (r shareRows) fill(ctx context.Context, t *tunnel, d direction, path testbed.Path, rounds int) error {
	// A span holds about two of cubic's cycles in the deep queue.
	const warmUp, span = 15 * time.Second, 15 * time.Second
	cloud, edge, err := t.Direct(ctx, "cubic")
	if err != nil {
		return err
	}
	direct := stream{cloud, edge}
	defer direct.close()
	tunnelled, err := startBulk(ctx, t, d, 1)
	if err != nil {
		return err
	}
	defer tunnelled.stop()
	plain := newBulk()
	defer plain.stop()
	plain.add(direct, d, nil)

	if err := testbed.Sleep(ctx, warmUp); err != nil {
		return err
	}
	for range rounds {
		var plainRate float64
		rate, err := tunnelled.rate(func() (err error) {
			plainRate, err = plain.rateOver(ctx, span)
			return err
		})
		if err != nil {
			return err
		}
		r.tunnelled.Add(t.name, 100*rate/path.BytesPerSecond())
		r.plain.Add(t.name, 100*plainRate/path.BytesPerSecond())
	}
	return nil
}
