package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// bench is what the sections of one run share.
type bench struct {
	options
	dir   string // temporary: logs, sockets, certificates
	sites atomic.Int32

	settled        func()        // see background
	foregroundDone chan struct{} // closed when only background sections are left

	controlMu sync.Mutex
	control   *controlPlane // nil until a section needs it
}

func newBench(ctx context.Context, o options) (*bench, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the benchmark makes network namespaces: run it as root")
	}
	b := &bench{options: o, foregroundDone: make(chan struct{})}
	err := b.buildPrograms(ctx)
	if err != nil {
		return nil, err
	}
	for _, c := range b.contenders {
		for _, p := range c.programs {
			if err := evict(b.program(p.name)); err != nil {
				return nil, err
			}
		}
	}
	if b.dir, err = os.MkdirTemp("", "culvert-bench-"); err != nil {
		return nil, err
	}
	return b, os.Chmod(b.dir, 0o711) // Contenders that are not root have folders in it.
}

func (b *bench) close(keepLogs bool) {
	b.stopControlPlane()
	if keepLogs {
		log.Print("the logs are in ", b.dir)
	} else if err := os.RemoveAll(b.dir); err != nil {
		log.Print(err)
	}
}

// program returns the path of a built binary.
func (b *bench) program(name string) string { return filepath.Join(b.root, "bin", name) }

func (b *bench) buildPrograms(ctx context.Context) error {
	if !b.build {
		return nil
	}
	for _, c := range b.contenders {
		for _, p := range c.programs {
			log.Print("building ", p.name)
			build := exec.CommandContext(ctx, "nice", "go", "build", "-trimpath", "-buildvcs=false", "-o", b.program(p.name), p.pkg)
			build.Dir = filepath.Join(b.root, p.module)
			build.Env = append(os.Environ(), "CGO_ENABLED=0")
			if output, err := build.CombinedOutput(); err != nil {
				return fmt.Errorf("building %s: %w\n%s", p.name, err, output)
			}
		}
	}
	return nil
}

// evict drops a file from the page cache. How much of a program counts as
// resident depends on how its pages got there, so all are read anew from disk.
func evict(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close())
}

// newSite returns a site with addresses that no other has. The caller closes it.
func (b *bench) newSite(ctx context.Context, name string, path testbed.Path) (*testbed.Site, error) {
	number := int(b.sites.Add(1))
	path.Congestion = cmp.Or(path.Congestion, b.congestion)
	site, err := testbed.NewSite(ctx, filepath.Join(b.dir, strconv.Itoa(number)+"-"+name), number, path)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Mkdir(serverSide.in(site), 0o700), os.Mkdir(agentSide.in(site), 0o700)); err != nil {
		site.Close()
		return nil, err
	}
	return site, nil
}

// A side of a tunnel has a folder of its own on the site, which belongs to its user.
type side string

const serverSide, agentSide side = "server", "agent"

func (s side) in(site *testbed.Site, name ...string) string {
	return filepath.Join(site.Dir, string(s), filepath.Join(name...))
}

// subject returns Culvert, if it takes part in this run.
func (b *bench) subject() (contender, bool) { return b.contender(report.Subject) }

// contender returns one that takes part in this run.
func (b *bench) contender(name string) (contender, bool) {
	i := slices.IndexFunc(b.contenders, func(c contender) bool { return c.name == name })
	if i < 0 {
		return contender{}, false
	}
	return b.contenders[i], true
}

// fewRounds is the number of rounds for rows whose samples are slow and steady.
func (b *bench) fewRounds() int { return (b.rounds + 1) / 2 }

// lineup is a running tunnel for each contender, each on a site of its own.
type lineup []*tunnel

func (b *bench) startAll(ctx context.Context, path testbed.Path) (lineup, error) {
	tunnels := make(lineup, len(b.contenders))
	var starts errgroup.Group
	for i, c := range b.contenders {
		starts.Go(func() (err error) {
			tunnels[i], err = b.start(ctx, c, path)
			return err
		})
	}
	if err := starts.Wait(); err != nil {
		tunnels.close()
		return nil, err
	}
	return tunnels, nil
}

func (l lineup) close() {
	for _, t := range l {
		if t != nil {
			t.Close()
		}
	}
}

// inTurn gives each tunnel the machine to itself, once a round. Each round
// starts with another, so that drift and order favour none.
func (l lineup) inTurn(rounds int, trial func(*tunnel) error) error {
	for round := range rounds {
		for i := range l {
			t := l[(round+i)%len(l)]
			if err := trial(t); err != nil {
				return fmt.Errorf("%s: %w", t.name, err)
			}
		}
	}
	return nil
}

// together runs all tunnels at once. It is for paths so slow that they leave
// the processors nearly idle.
func (l lineup) together(trial func(*tunnel) error) error {
	var trials errgroup.Group
	for _, t := range l {
		trials.Go(func() error { return lineup{t}.inTurn(1, trial) })
	}
	return trials.Wait()
}

// bothWaysAtOnce runs trial for every contender and both directions together,
// each on a path of its own.
func (b *bench) bothWaysAtOnce(ctx context.Context, path testbed.Path, trial func(*tunnel, direction) error) error {
	lineups := map[direction]lineup{}
	for _, d := range directions() {
		tunnels, err := b.startAll(ctx, path)
		if err != nil {
			return err
		}
		defer tunnels.close()
		lineups[d] = tunnels
	}
	var trials errgroup.Group
	for d, tunnels := range lineups {
		trials.Go(func() error { return tunnels.together(func(t *tunnel) error { return trial(t, d) }) })
	}
	return trials.Wait()
}
