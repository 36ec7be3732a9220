package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

const (
	// tcpKeepAlive is Go's default, which konnectivity's server leaves in place.
	// Its own keepalive comes once an hour.
	tcpKeepAlive = 15 * time.Second
	// idleCycle holds a whole number of Culvert's heartbeats, and of tcpKeepAlive.
	idleCycle = 15 * heartbeat
)

// measureIdle watches linked agents that have nothing to do, for as long as the
// other sections run. It counts all that the edge host sends and receives, the
// agent's traffic with the apiserver included.
func measureIdle(ctx context.Context, b *bench) ([]*report.Row, error) {
	tunnels, err := b.startAll(ctx, testbed.Path{})
	if err != nil {
		return nil, err
	}
	defer func() { tunnels.close() }()
	var pinging *tunnel
	if c, ok := b.contender(konnectivity); ok {
		// Its server lets an agent ping only every 30 s, and TCP would probe in
		// between. The server's own pings may come sooner than any probe.
		if pinging, err = b.start(ctx, c, testbed.Path{}, fmt.Sprint("--keepalive-time=", heartbeat)); err != nil {
			return nil, err
		}
		tunnels = append(tunnels, pinging)
	}
	b.settled()

	memory := report.NewRow("Idle agent: resident memory", "MiB", report.AtMost(0.6, konnectivity))
	private := report.NewRow("Idle agent: the same without its program file", "MiB")
	traffic := report.NewRow("Idle agent: IPv4 packets, both ways", "MB a day", report.AtMost(1))
	const each = "Idle agent: the same in one keepalive period, "
	probes := report.NewRow(each+"konnectivity with its default of TCP keepalives", "bytes", report.AtMost(1, konnectivity))
	pings := report.NewRow(each+"konnectivity with pings of its own", "bytes", report.AtMost(1, konnectivity))
	err = tunnels.together(func(t *tunnel) error {
		perSecond, err := b.watchTraffic(ctx, t)
		if err != nil {
			return err
		}
		resident, residentErr := t.agent.Resident()
		anonymous, anonymousErr := t.agent.Anonymous()
		switch {
		case t == pinging:
			pings.Add(t.name, perSecond*heartbeat.Seconds())
		case t.name == konnectivity:
			probes.Add(t.name, perSecond*tcpKeepAlive.Seconds())
		case t.name == report.Subject:
			pings.Add(t.name, perSecond*heartbeat.Seconds())
			probes.Add(t.name, perSecond*heartbeat.Seconds())
		}
		if t != pinging {
			traffic.Add(t.name, perSecond*(24*time.Hour).Seconds()/1e6)
			memory.Add(t.name, mebibytes(resident))
			private.Add(t.name, mebibytes(anonymous))
		}
		// A tunnel that had lost its link would look cheap.
		return errors.Join(residentErr, anonymousErr, tryShell(ctx, t, openLimit), b.profile(ctx, t, heapProfile, "heap idle")())
	})
	if err != nil {
		return nil, err
	}
	return []*report.Row{memory, private, traffic, probes, pings}, nil
}

// watchTraffic returns bytes a second over whole cycles, since a part of one
// would favour whoever had no keepalive in it.
func (b *bench) watchTraffic(ctx context.Context, t *tunnel) (float64, error) {
	const startUpTraffic = 5 * time.Second
	if err := testbed.Sleep(ctx, startUpTraffic); err != nil {
		return 0, err
	}
	before, err := t.Traffic()
	cycles := time.NewTicker(b.idle)
	defer cycles.Stop()
	var (
		after   int64
		watched time.Duration
		enough  <-chan struct{} // nil in the first cycle
	)
	for err == nil {
		select {
		case <-cycles.C:
			after, err = t.Traffic()
			watched, enough = watched+b.idle, b.foregroundDone
		case <-enough:
			return float64(after-before) / watched.Seconds(), nil
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return 0, err
}
