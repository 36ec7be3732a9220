package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

const stalledReaders = 32

// measureStalledReaders has one reader after another run at full speed and then
// stop for good. It does so on the long path, where windows grow large. A tunnel
// may never recover, so each trial has new processes.
func measureStalledReaders(ctx context.Context, b *bench) ([]*report.Row, error) {
	var rows []*report.Row
	for _, d := range directions() {
		title := fmt.Sprintf("%d stalled streams %s: ", stalledReaders, d)
		trial := stallTrial{
			direction: d,
			working:   report.NewRow(title+"an open shell, a new shell and a new copy work", "of 3", report.AtLeast(3)),
			resident:  report.NewRow(title+"the agent's peak resident memory", "MiB", report.AtMost(agentMemoryLimit)),
			charged:   report.NewRow(title+"the same plus its socket buffers", "MiB", report.AtMost(agentMemoryLimit)),
		}
		rows = append(rows, trial.working, trial.resident, trial.charged)
		for range (b.rounds + 4) / 5 {
			tunnels, err := b.startAll(ctx, longPath())
			if err != nil {
				return nil, err
			}
			err = tunnels.inTurn(1, func(t *tunnel) error { return trial.run(ctx, b, t) })
			tunnels.close()
			if err != nil {
				return nil, err
			}
		}
	}
	return rows, nil
}

type stallTrial struct {
	direction                  direction
	working, resident, charged *report.Row
}

func (s stallTrial) run(ctx context.Context, b *bench, t *tunnel) error {
	// Each reader has time to open its window, and overlaps with a few others.
	const runFor, stagger, patience = 600 * time.Millisecond, 100 * time.Millisecond, time.Second
	old, err := openShell(ctx, t)
	if err != nil {
		return err
	}
	defer old.close()
	streams, err := t.openMany(ctx, stalledReaders)
	if err != nil {
		return err
	}
	flows := newBulk()
	defer flows.stop()
	for _, stream := range streams {
		running, stall := context.WithTimeout(ctx, runFor)
		defer stall()
		flows.add(stream, s.direction, running.Done())
		_ = testbed.Sleep(ctx, stagger) // The next wait reports it.
	}
	if err := flows.awaitBlocked(ctx, runFor); err != nil {
		return err
	}

	_, oldErr := old.keystroke(patience)
	working := 0
	for _, err := range []error{oldErr, tryShell(ctx, t, patience), tryCopy(ctx, t, s.direction, patience)} {
		if err == nil {
			working++
		} else if t.name == report.Subject {
			log.Print("beside stalled streams: ", err)
		}
	}
	resident, residentErr := t.agent.PeakResident()
	sockets, socketsErr := t.agent.SocketMemory()
	s.working.Add(t.name, float64(working))
	s.resident.Add(t.name, mebibytes(resident))
	s.charged.Add(t.name, mebibytes(resident+sockets))
	return errors.Join(residentErr, socketsErr, b.profile(ctx, t, heapProfile, "heap stalled "+string(s.direction))(), ctx.Err())
}

func tryShell(ctx context.Context, t *tunnel, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	s, err := openShell(ctx, t)
	if err != nil {
		return err
	}
	defer s.close()
	_, err = s.keystroke(patience)
	return err
}

func tryCopy(ctx context.Context, t *tunnel, d direction, patience time.Duration) error {
	const enough = 256 << 10
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	flow, err := startBulk(ctx, t, d, 1)
	if err != nil {
		return err
	}
	defer flow.stop()
	return testbed.Await(ctx, patience, func() error {
		if got := flow.received.Load(); got < enough {
			return errors.Join(fmt.Errorf("a new copy carried only %d bytes", got), flow.err())
		}
		return nil
	})
}
