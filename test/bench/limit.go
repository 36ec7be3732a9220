package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"time"

	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// crowd leaves one of the chart's limits.streamsPerLink for a new shell.
const crowd = 1024 - 1

// bothWays is shown without a target, which is for one direction at a time.
const bothWays = "stalled both ways"

// A load is what a crowd of streams does. start returns once it is at its worst.
type load struct {
	title string
	path  testbed.Path
	start func(context.Context, *bulk, []stream) error
}

func loads() []load {
	return []load{
		{"stalled " + string(fromEdge), longPath(), stall(fromEdge)},
		{"stalled " + string(toEdge), longPath(), stall(toEdge)},
		{bothWays, longPath(), stall(directions()...)},
		{"busy " + string(fromEdge), testbed.Path{}, keepBusy(fromEdge)},
		{"busy " + string(toEdge), testbed.Path{}, keepBusy(toEdge)},
		{"busy " + string(fromEdge) + " at 10 Mbit/s", slowPath(), keepBusy(fromEdge)},
		{"each with a request of 256 KiB", testbed.Path{}, sendRequests},
	}
}

// measureStreamLimit fills a link with streams, and watches what a container
// would be charged for the agent. The others have no such limit to fill.
func measureStreamLimit(ctx context.Context, b *bench) ([]*report.Row, error) {
	culvert, ok := b.subject()
	if !ok {
		return nil, nil
	}
	var rows []*report.Row
	for _, l := range loads() {
		title := "1,023 streams " + l.title + ": "
		memory := report.NewRow(title+"the agent's peak memory with its sockets", "% of its limit", report.AtMost(90))
		if l.title == bothWays {
			memory.Targets = nil
		}
		shell := report.NewRow(title+"a new shell works", "of 1", report.AtLeast(1))
		rows = append(rows, memory, shell)
		t, err := b.start(ctx, culvert, l.path)
		if err != nil {
			return nil, err
		}
		err = l.run(ctx, b, t, memory, shell)
		t.Close()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", l.title, err)
		}
	}
	return rows, nil
}

func (l load) run(ctx context.Context, b *bench, t *tunnel, memory, shell *report.Row) error {
	const patience = 2 * time.Second
	socketsPeak := watchSockets(ctx, t.agent)
	flows := newBulk()
	defer flows.stop()
	streams, err := t.openMany(ctx, crowd)
	if err == nil {
		boundTargets(streams)
		err = l.start(ctx, flows, streams)
	}
	if err != nil {
		_, _ = socketsPeak()
		return err
	}
	if err := tryShell(ctx, t, patience); err != nil {
		log.Printf("beside streams %s: %v", l.title, err)
		shell.Add(t.name, 0)
	} else {
		shell.Add(t.name, 1)
	}
	// The two peaks need not fall together, so their sum errs on the high side.
	sockets, socketsErr := socketsPeak()
	resident, residentErr := t.agent.PeakResident()
	log.Printf("%s: %.1f MiB resident and %.1f MiB in sockets", l.title, mebibytes(resident), mebibytes(sockets))
	memory.Add(t.name, 100*mebibytes(resident+sockets)/agentMemoryLimit)
	return errors.Join(socketsErr, residentErr, flows.err(), b.profile(ctx, t, heapProfile, "heap "+l.title)())
}

// boundTargets keeps the target's own sockets from taking gigabytes, at which
// the kernel drops packets of every connection on the machine.
func boundTargets(streams []stream) {
	for _, s := range streams {
		if target, ok := s.edge.(*net.TCPConn); ok {
			_ = target.SetWriteBuffer(128 << 10) // It fails only once closed.
		}
	}
}

// watchSockets samples a process's socket memory until peak is called.
func watchSockets(ctx context.Context, p *testbed.Process) (peak func() (int64, error)) {
	ctx, stop := context.WithCancel(ctx)
	var most int64
	var sampling errgroup.Group
	sampling.Go(func() error {
		for {
			last := testbed.Sleep(ctx, 200*time.Millisecond) != nil
			now, err := p.SocketMemory()
			if most = max(most, now); err != nil || last {
				return err
			}
		}
	})
	return func() (int64, error) {
		stop()
		err := sampling.Wait()
		return most, err
	}
}

// stall lets the first few readers open their windows before they stop, which
// uses up the budget. The rest never read.
func stall(ways ...direction) func(context.Context, *bulk, []stream) error {
	const early, runFor, stagger = 8, 600 * time.Millisecond, 200 * time.Millisecond
	return func(ctx context.Context, flows *bulk, streams []stream) error {
		never := make(chan struct{})
		close(never)
		for i, s := range streams {
			stop := never
			if i < early {
				stop = make(chan struct{})
				time.AfterFunc(runFor, func() { close(stop) })
			}
			for _, d := range ways {
				flows.add(s, d, stop)
			}
			if i < early {
				_ = testbed.Sleep(ctx, stagger) // The next wait reports it.
			}
		}
		return flows.awaitBlocked(ctx, 2*time.Second)
	}
}

func keepBusy(d direction) func(context.Context, *bulk, []stream) error {
	return func(ctx context.Context, flows *bulk, streams []stream) error {
		for _, s := range streams {
			flows.add(s, d, nil)
		}
		rate, err := flows.rateOver(ctx, 5*time.Second)
		log.Printf("busy %s: %.1f MB/s", d, rate/1e6)
		return err
	}
}

// sendRequests has every stream carry one request and a short answer, all at once.
func sendRequests(_ context.Context, flows *bulk, streams []stream) error {
	flows.streams = streams
	deadline := time.Now().Add(openLimit)
	var copies errgroup.Group
	for _, s := range streams {
		copies.Go(func() error {
			_ = s.cloud.SetDeadline(deadline)
			_, writeErr := s.cloud.Write(flows.block)
			_, readErr := s.cloud.Read(make([]byte, 1))
			return errors.Join(writeErr, readErr)
		})
		copies.Go(func() error {
			_ = s.edge.SetDeadline(deadline)
			_, readErr := io.CopyN(io.Discard, s.edge, blockSize)
			_, writeErr := s.edge.Write([]byte{0})
			return errors.Join(readErr, writeErr)
		})
	}
	return copies.Wait()
}
