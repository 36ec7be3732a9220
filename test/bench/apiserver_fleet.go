package main

import (
	"context"
	"errors"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
	"culvert.dev/culvert/test/fleet"
	"culvert.dev/culvert/test/lab"
)

// measureFleetThroughAPIServer is what idle links cost the apiserver that carries them.
func measureFleetThroughAPIServer(ctx context.Context, b *bench) (rows []*report.Row, err error) {
	if _, ok := b.subject(); !ok {
		return nil, nil
	}
	c := &culvertFleet{}
	defer func() { err = errors.Join(err, c.close(err)) }()
	if err := c.start(ctx, b, fleet.Options{Name: "bench-small", ViaAPIServer: true}); err != nil {
		return nil, err
	}
	if err := c.populate(ctx, smallFleet); err != nil {
		return nil, err
	}
	before, err := watchAPIServer(ctx, c.Lab)
	if err != nil {
		return nil, err
	}
	if err := c.link(ctx); err != nil {
		return nil, err
	}
	after, err := watchAPIServer(ctx, c.Lab)
	if err != nil {
		return nil, err
	}
	add := func(title, unit string, value float64) {
		rows = append(rows, report.NewRow(title, unit))
		rows[len(rows)-1].Add(report.Subject, value)
	}
	const each = "The apiserver's cost for each of 1,000 idle links through it: "
	add(each+"resident memory", "KiB", (after.resident-before.resident)/smallFleet/1024)
	add(each+"live heap and stacks", "KiB", (after.live-before.live)/smallFleet/1024)
	add(each+"CPU", "millicores", (after.millicores-before.millicores)/smallFleet)

	stopped := time.Now()
	if err := errors.Join(c.StopAPIServer(ctx), c.StartAPIServer(ctx, lab.APIServer{})); err != nil {
		return rows, err
	}
	ready := time.Now()
	err = testbed.Await(ctx, 2*time.Minute, func() error {
		back, err := c.Firsts(stopped, fleet.Greeted)
		if err != nil || len(back) < smallFleet {
			return errors.Join(err, errors.New("some agents are not back"), testbed.Sleep(ctx, time.Second))
		}
		add("The apiserver restarts: from when it is ready until those 1,000 are linked again", "s", back[len(back)-1].Sub(ready).Seconds())
		return nil
	})
	return rows, errors.Join(err, fleet.AskAll(ctx, c.socket, c.nodes, 0))
}

type apiServerUse struct {
	footprint
	millicores float64
}

// watchAPIServer collects garbage first, so that a collection is not due while it reads the CPU.
func watchAPIServer(ctx context.Context, cluster *lab.Lab) (use apiServerUse, err error) {
	const settle, fourHeartbeats = 10 * time.Second, 4 * heartbeat
	apiserver, api := &fleetServer{}, cluster.Client.Discovery().RESTClient()
	if err := errors.Join(apiserver.observe(cluster.ControlPlane().PID("kube-apiserver")), testbed.Sleep(ctx, settle)); err != nil {
		return use, err
	}
	resident, err := apiserver.process.Resident()
	if use.resident = float64(resident); err != nil {
		return use, err
	}
	for range 2 { // A sync.Pool lets go in the second collection.
		if _, err := api.Get().AbsPath("/debug/pprof/heap").Param("gc", "1").DoRaw(ctx); err != nil {
			return use, err
		}
	}
	page, err := api.Get().AbsPath("/metrics").DoRaw(ctx)
	if err != nil {
		return use, err
	}
	if use.live, err = fleet.Sum(page, "go_memstats_heap_alloc_bytes ", "go_memstats_stack_inuse_bytes "); err != nil {
		return use, err
	}
	used, err := apiserver.cpuDuring(func() error { return testbed.Sleep(ctx, fourHeartbeats) })
	use.millicores = milliseconds(used) / fourHeartbeats.Seconds()
	return use, err
}
