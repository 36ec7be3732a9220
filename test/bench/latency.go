package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

func slowPath() testbed.Path {
	return testbed.Path{BitsPerSecond: 10e6, RoundTrip: 50 * time.Millisecond}
}

// measureSlowPath is how a shell feels while a copy fills a slow link.
func measureSlowPath(ctx context.Context, b *bench) ([]*report.Row, error) {
	return b.echoBesideBulk(ctx, echoTrial{
		path: slowPath(), label: "10 Mbit/s, 50 ms", span: 3 * time.Second, rounds: b.fewRounds(),
		echo: []report.Target{report.AtMost(0.2, konnectivity), report.AtMost(1.4, floor)},
		fill: []report.Target{report.AtLeast(95)},
	})
}

// measureCellularPath is the same with real TCP from end to end, and loss.
func measureCellularPath(ctx context.Context, b *bench) ([]*report.Row, error) {
	return b.echoBesideBulk(ctx, echoTrial{
		path:  testbed.Path{BitsPerSecond: 10e6, RoundTrip: 80 * time.Millisecond, LossPercent: 1},
		label: "10 Mbit/s, 80 ms, 1% loss", span: 20 * time.Second, rounds: b.fewRounds(),
		echo: []report.Target{report.AtMost(0.5, konnectivity)},
		fill: []report.Target{report.AtLeast(1, konnectivity)},
	})
}

type echoTrial struct {
	path       testbed.Path
	label      string
	span       time.Duration // of one sample
	rounds     int
	echo, fill []report.Target
}

// echoBesideBulk runs every contender and both directions at once, each on a
// path of its own.
func (b *bench) echoBesideBulk(ctx context.Context, trial echoTrial) ([]*report.Row, error) {
	lineups := map[direction]lineup{}
	for _, d := range directions() {
		tunnels, err := b.startAll(ctx, trial.path)
		if err != nil {
			return nil, err
		}
		defer tunnels.close()
		lineups[d] = tunnels
	}

	var rows []*report.Row
	var trials errgroup.Group
	for _, d := range directions() {
		echo := report.NewRow(fmt.Sprintf("Echo beside a copy %s, %s", d, trial.label), "ms", trial.echo...)
		fill := report.NewRow(fmt.Sprintf("The copy %s, %s", d, trial.label), "% of the link", trial.fill...)
		if d == fromEdge {
			echo.Chart = report.Lower
		}
		rows = append(rows, echo, fill)
		trials.Go(func() error {
			return lineups[d].together(func(t *tunnel) error { return trial.run(ctx, t, d, echo, fill) })
		})
	}
	if err := trials.Wait(); err != nil {
		return nil, err
	}
	return rows, nil
}

// run takes its samples one after another from a single copy, since a new copy
// would first wait for seconds behind what the last one left in the buffers.
func (e echoTrial) run(ctx context.Context, t *tunnel, d direction, echo, fill *report.Row) error {
	const warmUp = 3 * time.Second
	terminal, err := openShell(ctx, t)
	if err != nil {
		return err
	}
	defer terminal.close()
	flow, err := startBulk(ctx, t, d, 1)
	if err != nil {
		return err
	}
	defer flow.stop()
	if err := testbed.Sleep(ctx, warmUp); err != nil {
		return err
	}
	for range e.rounds {
		var delays []float64
		rate, err := flow.rate(func() (err error) {
			delays, err = terminal.typeFor(ctx, e.span)
			return err
		})
		if err != nil {
			return err
		}
		echo.Add(t.name, report.Median(delays))
		fill.Add(t.name, 100*rate/e.path.BytesPerSecond())
	}
	return nil
}

// typeFor returns the delay of each keystroke in milliseconds. Random pauses
// keep the typing out of step with the copy.
func (s shell) typeFor(ctx context.Context, span time.Duration) ([]float64, error) {
	var delays []float64
	for end := time.Now().Add(span); time.Now().Before(end); {
		delay, err := s.keystroke(time.Minute)
		if err != nil {
			return nil, err
		}
		delays = append(delays, milliseconds(delay))
		if err := testbed.Sleep(ctx, rand.N(100*time.Millisecond)); err != nil {
			return nil, err
		}
	}
	return delays, nil
}
