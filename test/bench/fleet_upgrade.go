package main

import (
	"context"
	"errors"
	"log"
	"slices"
	"syscall"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
	"culvert.dev/culvert/test/fleet"
)

const (
	// memoryLimit is the chart's for a server, in MiB.
	memoryLimit = 2048
	// probeTimeout is that of the chart's liveness probe, in seconds.
	probeTimeout = 4
	requestPace  = 10 * time.Millisecond
	watchPace    = 100 * time.Millisecond
)

// measureUpgrade replaces the process of a server that holds the large fleet, and pooled connections to its nodes.
func measureUpgrade(ctx context.Context, b *bench) (_ []*report.Row, err error) {
	if _, ok := b.subject(); !ok {
		return nil, nil
	}
	c := &culvertFleet{}
	defer func() { err = errors.Join(err, c.close(err)) }()
	if err := c.start(ctx, b, fleet.Options{Name: "bench-upgrade"}); err != nil {
		return nil, err
	}
	if err := c.populate(ctx, largeFleet); err != nil {
		return nil, err
	}
	// One simulator would not have the open files for every link and every connection.
	half := len(c.nodes) / 2
	if err := errors.Join(c.StartAgents(c.nodes[:half]), c.StartAgents(c.nodes[half:]), c.server.AwaitLinks(ctx, len(c.nodes))); err != nil {
		return nil, err
	}
	kept, err := roomForConnections()
	if err != nil {
		return nil, err
	}
	pool, err := fleet.Hold(ctx, c.socket, c.nodes[:kept])
	if err != nil {
		return nil, err
	}
	defer pool.Close()

	var t table
	const title = "10,000 agents move to a new server process: "
	t.row(title+"open connections that move with them", "connections").Add(report.Subject, float64(kept))
	failed := t.row(title+"failed requests", "count", report.AtMost(0))
	longest := t.row(title+"the longest request", "s")
	probe := t.row(title+"the longest answer to a liveness probe", "s", report.AtMost(probeTimeout))
	exit := t.row(title+"the old one exits after", "s")
	oldMemory := t.row(title+"the old one's peak resident memory", "MiB", report.AtMost(memoryLimit))
	newMemory := t.row(title+"the new one's peak resident memory", "MiB", report.AtMost(memoryLimit))

	finish := fleet.StartBarrage(ctx, c.nodes, requestPace, c.socket)
	u, err := c.upgrade(ctx)
	outcome := finish()
	if err != nil {
		return nil, err
	}
	failures := slices.Concat(outcome.Failures, pool.Ask(ctx))
	if len(failures) > 0 {
		log.Printf("of %d requests, these failed first: %v", outcome.Requests+kept, errors.Join(failures[:min(len(failures), 5)]...))
	}
	peak, err := c.process.PeakResident()
	failed.Add(report.Subject, float64(len(failures)))
	longest.Add(report.Subject, outcome.Longest.Seconds())
	probe.Add(report.Subject, u.longestProbe.Seconds())
	exit.Add(report.Subject, u.exit.Seconds())
	oldMemory.Add(report.Subject, mebibytes(u.oldPeak))
	newMemory.Add(report.Subject, mebibytes(peak))
	return t.rows, err
}

type upgraded struct {
	exit, longestProbe time.Duration
	oldPeak            int64
}

// upgrade does what Kubernetes does to a DaemonSet's pod. It returns once the old
// process has gone, and the new one has every link.
func (c *culvertFleet) upgrade(ctx context.Context) (u upgraded, err error) {
	oldProcess := c.process
	old, err := c.server.StartSuccessor(ctx)
	if err != nil {
		return u, err
	}
	stopped := time.Now()
	if err := errors.Join(c.observe(c.server.PID()), old.Signal(syscall.SIGTERM)); err != nil {
		return u, err
	}
	for !old.Gone() {
		if peak, err := oldProcess.PeakResident(); err == nil { // It may have just gone.
			u.oldPeak = max(u.oldPeak, peak)
		}
		asked := time.Now()
		_, err := c.server.Get(ctx, "/healthz")
		u.longestProbe = max(u.longestProbe, time.Since(asked))
		if err := errors.Join(err, testbed.Sleep(ctx, watchPace)); err != nil {
			return u, err
		}
	}
	u.exit = time.Since(stopped)
	return u, c.server.AwaitLinks(ctx, len(c.nodes))
}
