package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
	"culvert.dev/culvert/test/fleet"
)

// An idle server is left alone for the first, and watched for the second.
const settleTime, twoHeartbeats = 3 * time.Second, 2 * heartbeat

// fleetServer is any contender's server with a fleet before it.
type fleetServer struct {
	name    string
	status  fleet.Status
	socket  string
	process *testbed.Process
	nodes   []fleet.Node
	empty   footprint // before it had any node
}

// footprint is in bytes.
type footprint struct {
	resident float64 // as it was found
	live     float64 // heap and stacks, after a forced collection
}

func (s *fleetServer) observe(pid int, err error) error {
	s.process = testbed.Observe(pid)
	return err
}

// memory also writes the heap's profile, if it is given a directory.
func (s *fleetServer) memory(ctx context.Context, profiles, label string) (footprint, error) {
	resident, err := s.process.Resident()
	if err != nil {
		return footprint{}, err
	}
	var profile []byte
	for range 2 { // A sync.Pool lets go in the second collection.
		if profile, err = s.status.Get(ctx, "/debug/pprof/"+string(heapProfile)); err != nil {
			return footprint{}, err
		}
	}
	live, err := s.status.Metric(ctx, "go_memstats_heap_alloc_bytes ", "go_memstats_stack_inuse_bytes ")
	if profiles != "" {
		name := fmt.Sprintf("%s-fleet-%d-heap-%s.pprof", s.name, len(s.nodes), label)
		err = errors.Join(err, os.MkdirAll(profiles, 0o755), os.WriteFile(filepath.Join(profiles, name), profile, 0o644))
	}
	return footprint{float64(resident), live}, err
}

// cpuDuring returns the processor time that the server uses while work runs.
func (s *fleetServer) cpuDuring(work func() error) (time.Duration, error) {
	before, beforeErr := s.process.CPU()
	err := work()
	after, afterErr := s.process.CPU()
	return after - before, errors.Join(err, beforeErr, afterErr)
}

// rivals are the servers that have the large fleet.
func (f *fleetRun) rivals() []*fleetServer {
	if f.rival == nil {
		return []*fleetServer{&f.large.fleetServer}
	}
	return []*fleetServer{&f.large.fleetServer, f.rival}
}

// memoryRows adds rows for the memory for each agent, which add measures.
func (f *fleetRun) memoryRows(state string) (add func(ctx context.Context, s *fleetServer, label string) (footprint, error)) {
	resident := f.row("Server memory per agent, "+state+": resident", "KiB", report.AtMost(0.6, konnectivity))
	live := f.row("Server memory per agent, "+state+": live heap and stacks", "KiB", report.AtMost(0.6, konnectivity))
	return func(ctx context.Context, s *fleetServer, label string) (footprint, error) {
		full, err := s.memory(ctx, f.profiles, label)
		if err == nil {
			resident.Add(s.name, (full.resident-s.empty.resident)/largeFleet/1024)
			live.Add(s.name, (full.live-s.empty.live)/largeFleet/1024)
		}
		return full, err
	}
}

// compareMemory measures each rival, and returns Culvert's total.
func (f *fleetRun) compareMemory(ctx context.Context, state, label string) (culvert footprint, err error) {
	add := f.memoryRows(state)
	for _, s := range f.rivals() {
		full, err := add(ctx, s, label)
		if err != nil {
			return footprint{}, fmt.Errorf("%s: %w", s.name, err)
		}
		if s.name == report.Subject {
			culvert = full
		}
	}
	return culvert, nil
}

// growthRows adds a figure for both fleets, and the second over the first.
func (f *fleetRun) growthRows(title, unit string, limit float64) (add func(small, large float64)) {
	smalls, larges := f.row(title+", 1,000 agents", unit), f.row(title+", 10,000 agents", unit)
	ratios := f.row(title+", 10,000 agents over 1,000", "ratio", report.AtMost(limit))
	return func(small, large float64) {
		smalls.Add(report.Subject, small)
		larges.Add(report.Subject, large)
		ratios.Add(report.Subject, large/small)
	}
}

func (f *fleetRun) measureIdle(ctx context.Context) error {
	if err := testbed.Sleep(ctx, settleTime); err != nil {
		return err
	}
	var smallCPU time.Duration
	largeCPU, err := f.large.cpuDuring(func() (err error) {
		smallCPU, err = f.small.cpuDuring(func() error { return testbed.Sleep(ctx, twoHeartbeats) })
		return err
	})
	if err != nil {
		return err
	}
	small, smallErr := f.small.memory(ctx, f.profiles, "idle")
	large, largeErr := f.compareMemory(ctx, "idle", "idle")
	if err := errors.Join(smallErr, largeErr); err != nil {
		return err
	}
	const mebibyte, growth = 1 << 20, largeFleet / smallFleet
	empty := f.row("Server's resident memory, no agents", "MiB")
	for _, s := range f.rivals() {
		empty.Add(s.name, s.empty.resident/mebibyte)
	}
	f.growthRows("Server's resident memory", "MiB", growth)(small.resident/mebibyte, large.resident/mebibyte)
	f.growthRows("Server's idle CPU", "millicores", growth)(
		milliseconds(smallCPU)/twoHeartbeats.Seconds(), milliseconds(largeCPU)/twoHeartbeats.Seconds())
	return nil
}

// measureRequests also shows that the idle agents were all linked.
func (f *fleetRun) measureRequests(ctx context.Context) error {
	answered := f.row("Agents on one server that each answer a request", "agents", report.AtLeast(largeFleet))
	cost := f.row("Server's CPU for a request with a 64 KiB answer", "ms")
	for _, s := range f.rivals() {
		used, err := s.cpuDuring(func() error { return fleet.AskAll(ctx, s.socket, s.nodes, fleet.MaxAnswer) })
		if err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		answered.Add(s.name, float64(len(s.nodes)))
		cost.Add(s.name, milliseconds(used)/float64(len(s.nodes)))
	}
	if _, err := f.compareMemory(ctx, "after that request", "used"); err != nil {
		return err
	}
	return errors.Join(fleet.AskAll(ctx, f.small.socket, f.small.nodes, fleet.MaxAnswer), f.measureKeptAlive(ctx), f.stopRival(ctx))
}

// roomForConnections returns for how many of the large fleet's nodes a server's open files allow a connection.
func roomForConnections() (int, error) {
	const otherFiles = 1000
	var files unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	return max(0, int(min(files.Max, 2*largeFleet+otherFiles))-largeFleet-otherFiles), err
}

// measureKeptAlive asks each node for a few small answers on one connection, as
// a scraper does, and leaves open as many of those as a server's files allow.
func (f *fleetRun) measureKeptAlive(ctx context.Context) error {
	const settle = 5 * time.Second
	kept, err := roomForConnections()
	if err != nil {
		return err
	}
	open := f.row("Connections kept alive after three answers of 12 KiB from each agent", "connections")
	add := f.memoryRows("with those")
	for _, s := range f.rivals() { // One at a time, for this process's own files.
		conns := make([]net.Conn, len(s.nodes))
		err := fleet.Each(ctx, len(s.nodes), func(ctx context.Context, i int) (err error) {
			if conns[i], err = scrape(ctx, s.socket, s.nodes[i]); err == nil && i >= kept {
				_ = conns[i].Close()
			}
			return err
		})
		if err = errors.Join(err, testbed.Sleep(ctx, settle)); err == nil {
			open.Add(s.name, float64(kept))
			_, err = add(ctx, s, "kept-alive")
		}
		for _, conn := range conns {
			if conn != nil {
				_ = conn.Close()
			}
		}
		if err = errors.Join(err, testbed.Sleep(ctx, settle)); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

func scrape(ctx context.Context, socket string, n fleet.Node) (net.Conn, error) {
	const answers, size = 3, 12 << 10
	ctx, cancel := context.WithTimeout(ctx, openLimit)
	defer cancel()
	conn, err := connect(ctx, socket, netip.AddrPortFrom(n.Address, fleet.KubeletPort).String())
	for i := 0; i < answers && err == nil; i++ {
		err = fleet.AskOver(conn, n, size)
	}
	return conn, err
}

// measureOpens alternates between the fleets, and asks a random node each time.
func (f *fleetRun) measureOpens(ctx context.Context) error {
	const pairs = 300
	add := f.growthRows("Open to first reply", "ms", 1.2)
	for range f.rounds {
		var times [2][]float64
		for i := range 2 * pairs {
			which := (i + 1) / 2 % 2 // small, large, large, small, ...
			c := []*culvertFleet{f.small, f.large}[which]
			node, start := c.nodes[rand.N(len(c.nodes))], time.Now()
			if err := fleet.Ask(ctx, c.socket, node, 0); err != nil {
				return err
			}
			times[which] = append(times[which], milliseconds(time.Since(start)))
		}
		add(report.Median(times[0]), report.Median(times[1]))
	}
	return nil
}
