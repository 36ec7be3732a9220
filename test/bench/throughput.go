package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// measureThroughput is the speed and cost of bulk data where only the
// processors set a limit.
func measureThroughput(ctx context.Context, b *bench) ([]*report.Row, error) {
	tunnels, err := b.startAll(ctx, testbed.Path{})
	if err != nil {
		return nil, err
	}
	defer tunnels.close()

	var speeds, totals, costs []*report.Row
	for _, d := range directions() {
		speed := report.NewRow("One stream "+string(d), "MB/s", report.AtLeast(2.5, konnectivity),
			report.AtLeast(2.5, remotedialer), report.AtLeast(1.2, yamux), report.AtLeast(0.8, floor))
		cost := report.NewRow("CPU of server plus agent, "+string(d), "s/GB", report.AtMost(0.4, konnectivity))
		total := report.NewRow("64 streams "+string(d), "MB/s", report.AtLeast(2, konnectivity, remotedialer), report.AtLeast(0.8, floor))
		if d == fromEdge {
			speed.Chart, cost.Chart = report.Higher, report.Lower
		}
		speeds, totals, costs = append(speeds, speed), append(totals, total), append(costs, cost)

		err := tunnels.inTurn(b.rounds, func(t *tunnel) error {
			rate, cores, err := b.saturate(ctx, t, d, 1)
			if err != nil {
				return err
			}
			speed.Add(t.name, rate/1e6)
			cost.Add(t.name, cores/(rate/1e9))
			return nil
		})
		if err != nil {
			return nil, err
		}
		err = tunnels.inTurn(b.fewRounds(), func(t *tunnel) error {
			rate, _, err := b.saturate(ctx, t, d, 64)
			total.Add(t.name, rate/1e6)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return append(append(speeds, totals...), costs...), nil
}

// saturate returns the bytes per second that count streams carry, and the
// cores that the tunnel keeps busy meanwhile.
func (b *bench) saturate(ctx context.Context, t *tunnel, d direction, count int) (rate, cores float64, err error) {
	const warmUp, span = 250 * time.Millisecond, time.Second
	flows, err := startBulk(ctx, t, d, count)
	if err != nil {
		return 0, 0, err
	}
	defer t.quiesce(ctx)
	defer flows.stop()
	if err := testbed.Sleep(ctx, warmUp); err != nil {
		return 0, 0, err
	}
	profiled := b.profile(ctx, t, cpuProfile, fmt.Sprintf("cpu %d %s", count, d))
	start := time.Now()
	before, beforeErr := t.cpu()
	rate, err = flows.rateOver(ctx, span)
	after, afterErr := t.cpu()
	cores = (after - before).Seconds() / time.Since(start).Seconds()
	return rate, cores, errors.Join(err, beforeErr, afterErr, profiled())
}

// quiesce waits a little for the tunnel to finish with closed streams, so that
// it takes no time from the next contender.
func (t *tunnel) quiesce(ctx context.Context) {
	const step = 20 * time.Millisecond
	for range 50 {
		before, _ := t.cpu() // A dead process is quiet, and fails its next trial.
		if testbed.Sleep(ctx, step) != nil {
			return
		}
		if after, _ := t.cpu(); after-before < step/10 {
			return
		}
	}
}

// measureLongPath shows whether one stream's window opens far enough.
func measureLongPath(ctx context.Context, b *bench) ([]*report.Row, error) {
	const warmUp, span = time.Second, time.Second
	path := longPath()
	tunnels, err := b.startAll(ctx, path)
	if err != nil {
		return nil, err
	}
	defer tunnels.close()

	var rows []*report.Row
	for _, d := range directions() {
		row := report.NewRow("One stream "+string(d)+", 500 Mbit/s, 50 ms", "% of the link", report.AtLeast(90))
		rows = append(rows, row)
		err := tunnels.inTurn(b.fewRounds(), func(t *tunnel) error {
			rate, err := streamRate(ctx, t, d, warmUp, span)
			row.Add(t.name, 100*rate/path.BytesPerSecond())
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return rows, nil
}

// streamRate starts one copy, lets it warm up, and returns its bytes per second over span.
func streamRate(ctx context.Context, t *tunnel, d direction, warmUp, span time.Duration) (float64, error) {
	flow, err := startBulk(ctx, t, d, 1)
	if err != nil {
		return 0, err
	}
	defer flow.stop()
	if err := testbed.Sleep(ctx, warmUp); err != nil {
		return 0, err
	}
	return flow.rateOver(ctx, span)
}

func longPath() testbed.Path {
	return testbed.Path{BitsPerSecond: 500e6, RoundTrip: 50 * time.Millisecond}
}
