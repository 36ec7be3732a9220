package main

import (
	"context"
	"fmt"
	"log"
	"math/rand/v2"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

func slowPath() testbed.Path {
	return testbed.Path{BitsPerSecond: 10e6, RoundTrip: 50 * time.Millisecond}
}

func cellularPath() testbed.Path {
	return testbed.Path{BitsPerSecond: 10e6, RoundTrip: 80 * time.Millisecond, Packets: true, LossPercent: 1}
}

// An echoTrial is how a shell feels while a copy fills a slow line.
type echoTrial struct {
	path       testbed.Path
	label      string
	span       time.Duration // of one sample
	echo, fill []report.Target
	charted    bool
}

func slowLine() echoTrial {
	return echoTrial{
		path: slowPath(), label: "10 Mbit/s, 50 ms", span: 3 * time.Second,
		echo: []report.Target{report.AtMost(0.2, konnectivity), report.AtMost(1.4, floor)},
		fill: []report.Target{report.AtLeast(95)},
	}
}

// stockLine has real TCP from end to end, and loss. Whoever asks for BBR gets it.
func stockLine() echoTrial {
	return echoTrial{
		path: cellularPath(), label: "10 Mbit/s, 80 ms, 1% loss", span: 20 * time.Second, charted: true,
		echo: []report.Target{report.AtMost(1.3, floor), report.AtMost(0.5, konnectivity)},
		fill: []report.Target{report.AtLeast(85), report.AtLeast(5, konnectivity)},
	}
}

// bbrLine and noBBRLine tell the kernel's share in stockLine's figures from the tunnel's.
func bbrLine() echoTrial {
	e := stockLine()
	e.path.Congestion, e.label, e.charted = "bbr", e.label+", all with BBR", false
	e.fill = []report.Target{report.AtLeast(1, konnectivity)}
	return e
}

func noBBRLine() echoTrial {
	e := stockLine()
	e.path.Congestion, e.path.Locked, e.label, e.charted = "cubic", true, e.label+", none with BBR", false
	e.echo, e.fill = []report.Target{report.AtMost(1.3, floor)}, nil
	return e
}

func farLine() echoTrial {
	return echoTrial{
		path:  testbed.Path{BitsPerSecond: 2e6, RoundTrip: 600 * time.Millisecond, Queue: 3 * time.Second, Packets: true, LossPercent: 0.5},
		label: "2 Mbit/s, 600 ms, 0.5% loss", span: 40 * time.Second,
		echo: []report.Target{report.AtMost(1.3, floor)},
		fill: []report.Target{report.AtLeast(75)},
	}
}

type echoRows struct{ median, tail, fill *report.Row }

func (e echoTrial) measure(ctx context.Context, b *bench) ([]*report.Row, error) {
	var all []*report.Row
	rows := map[direction]echoRows{}
	for _, d := range directions() {
		echo := fmt.Sprintf("Echo beside a copy %s, %s", d, e.label)
		r := echoRows{
			median: report.NewRow(echo, "ms", e.echo...),
			tail:   report.NewRow(echo+": 99th percentile", "ms"),
			fill:   report.NewRow(fmt.Sprintf("The copy %s, %s", d, e.label), "% of the link", e.fill...),
		}
		if e.charted && d == fromEdge {
			r.median.Chart, r.fill.Chart = report.Lower, report.Higher
		}
		rows[d], all = r, append(all, r.median, r.tail, r.fill)
	}
	return all, b.bothWaysAtOnce(ctx, e.path, func(t *tunnel, d direction) error { return e.run(ctx, t, d, b.fewRounds(), rows[d]) })
}

// run takes its samples one after another from a single copy, since a new copy
// would first wait for seconds behind what the last one left in the buffers.
func (e echoTrial) run(ctx context.Context, t *tunnel, d direction, rounds int, rows echoRows) error {
	warmUp := max(3*time.Second, 40*e.path.RoundTrip)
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
	var all []float64
	for range rounds {
		var delays []float64
		rate, err := flow.rate(func() (err error) {
			delays, err = terminal.typeFor(ctx, e.span)
			return err
		})
		if err != nil && t.name != report.Subject && ctx.Err() == nil {
			// On the far line a peer's own timeout can end its link, as yamux's does.
			log.Printf("%s failed during its copy %s, %s, so it has fewer samples: %v", t.name, d, e.label, err)
			break
		} else if err != nil {
			return err
		}
		rows.median.Add(t.name, report.Median(delays))
		rows.fill.Add(t.name, 100*rate/e.path.BytesPerSecond())
		all = append(all, delays...)
	}
	if len(all) > 0 {
		rows.tail.Add(t.name, report.Percentile(all, 99))
	}
	return nil
}

// typeFor returns the delay of each keystroke in milliseconds. Random pauses
// keep the typing out of step with the copy.
func (s shell) typeFor(ctx context.Context, span time.Duration) ([]float64, error) {
	var delays []float64
	for end := time.Now().Add(span); time.Now().Before(end); {
		delay, err := s.keystroke(3 * time.Minute)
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
