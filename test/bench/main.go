// Command bench measures Culvert side by side with other tunnels, as real
// processes in network namespaces, and says which targets hold. It needs root.
// docs/performance.md describes the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/test/bench/internal/report"
)

// A section measures some rows of the table.
type section struct {
	name    string
	measure func(context.Context, *bench) ([]*report.Row, error)
	// background is for a section that only waits. It runs beside the others,
	// and calls bench.settled once its processes are up.
	background bool
	// ownCluster is for a section that needs the machine without the shared
	// apiserver. It runs last.
	ownCluster bool
}

// sections lists everything that can be measured, in the table's order.
func sections() []section {
	return []section{
		{name: "throughput", measure: measureThroughput},
		{name: "grpc", measure: measureGRPC},
		{name: "long", measure: measureLongPath},
		{name: "slow", measure: measureSlowPath},
		{name: "cellular", measure: measureCellularPath},
		{name: "open", measure: measureOpens},
		{name: "stalled", measure: measureStalledReaders},
		{name: "limit", measure: measureStreamLimit},
		{name: "idle", measure: measureIdle, background: true},
		{name: "fleet", measure: measureFleet, ownCluster: true},
		{name: "members", measure: measureMembers, ownCluster: true},
		{name: "apiserver-fleet", measure: measureFleetThroughAPIServer, ownCluster: true},
		{name: "exec", measure: onRealCluster(measureExec), ownCluster: true},
		{name: "apiserver-stream", measure: onRealCluster(measureStreamThroughAPIServer, "--set", fmt.Sprintf("ports.http=%d,intercept.ports=%[1]d", targetPort)), ownCluster: true},
	}
}

type options struct {
	root       string // the repository
	sections   []section
	contenders []contender
	rounds     int
	idle       time.Duration
	congestion string
	profiles   string
	results    string
	docs       bool
	from       string
	build      bool
	keep       bool
}

func main() {
	log.SetFlags(log.Ltime)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func parseFlags() (o options, err error) {
	sectionName := func(s section) string { return s.name }
	rows := flag.String("rows", names(sections(), sectionName), "what to measure")
	chosen := flag.String("contenders", names(contenders(), contender.String), "whom to measure")
	flag.IntVar(&o.rounds, "rounds", 5, "samples for each figure; the slowest rows take about half as many")
	flag.DurationVar(&o.idle, "idle", 2*time.Minute, "the shortest time to watch idle agents")
	flag.StringVar(&o.congestion, "congestion", "", "TCP congestion control between the hosts (default: the machine's)")
	flag.StringVar(&o.profiles, "profiling", "", "write CPU and heap profiles of Culvert to this `directory`; they cost it some speed")
	flag.StringVar(&o.results, "json", "../../dist/bench.json", "write every sample to this `file`")
	flag.BoolVar(&o.docs, "docs", false, "rewrite the table and the chart of docs/performance.md")
	flag.StringVar(&o.from, "from", "", "measure nothing, and take the results from this `file`")
	flag.BoolVar(&o.build, "build", true, "build Culvert and its peers first")
	flag.BoolVar(&o.keep, "keep", false, "keep the directory with the processes' logs")
	flag.Parse()

	if o.rounds < 1 {
		return o, errors.New("-rounds: want at least 1")
	}
	if o.sections, err = choose(sections(), sectionName, *rows); err != nil {
		return o, fmt.Errorf("-rows: %w", err)
	}
	if o.contenders, err = choose(contenders(), contender.String, *chosen); err != nil {
		return o, fmt.Errorf("-contenders: %w", err)
	}
	if o.root, err = filepath.Abs("../.."); err != nil {
		return o, err
	}
	if _, err := os.Stat(filepath.Join(o.root, "test/bench/go.mod")); err != nil {
		return o, errors.New("run this in test/bench, or use `make bench`")
	}
	return o, nil
}

func names[T any](all []T, name func(T) string) string {
	var list []string
	for _, item := range all {
		list = append(list, name(item))
	}
	return strings.Join(list, ",")
}

func choose[T any](all []T, name func(T) string, list string) ([]T, error) {
	wanted := strings.Split(list, ",")
	for _, want := range wanted {
		if !slices.ContainsFunc(all, func(item T) bool { return name(item) == want }) {
			return nil, fmt.Errorf("%q is not one of %s", want, names(all, name))
		}
	}
	return slices.DeleteFunc(all, func(item T) bool { return !slices.Contains(wanted, name(item)) }), nil
}

func run(ctx context.Context) error {
	o, err := parseFlags()
	if err != nil {
		return err
	}
	var results *report.Results
	if o.from != "" {
		results, err = report.Load(o.from)
	} else {
		results, err = measure(ctx, o)
	}
	if results == nil {
		return err
	}
	// What was measured before a failure is still shown, but never published.
	fmt.Printf("\n%s\n%s\n%s\n", results.Machine, report.Text(results.Rows, results.Contenders), results.Summary())
	if o.from == "" {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(o.results), 0o755), results.Save(o.results))
	}
	if err == nil && o.docs {
		err = results.Publish(filepath.Join(o.root, "docs"))
	}
	return err
}

func measure(ctx context.Context, o options) (_ *report.Results, err error) {
	b, err := newBench(ctx, o)
	if err != nil {
		return nil, err
	}
	defer func() { b.close(o.keep || err != nil && ctx.Err() == nil) }()

	rows := make([][]*report.Row, len(o.sections))
	take := func(i int) (err error) {
		log.Print("measuring: ", o.sections[i].name)
		if rows[i], err = o.sections[i].measure(ctx, b); err != nil {
			return fmt.Errorf("%s: %w", o.sections[i].name, err)
		}
		return nil
	}
	var background errgroup.Group
	for i, s := range o.sections {
		if s.background {
			ready := make(chan struct{}, 2)
			b.settled = func() { ready <- struct{}{} }
			background.Go(func() error {
				defer func() { ready <- struct{}{} }()
				return take(i)
			})
			<-ready
		}
	}
	for i, s := range o.sections {
		if !s.background && !s.ownCluster && ctx.Err() == nil {
			err = errors.Join(err, take(i))
		}
	}
	close(b.foregroundDone)
	err = errors.Join(err, background.Wait())
	b.stopControlPlane()
	for i, s := range o.sections {
		if s.ownCluster && ctx.Err() == nil {
			err = errors.Join(err, take(i))
		}
	}
	return &report.Results{
		Machine:    describeMachine(o.congestion),
		Contenders: strings.Split(names(o.contenders, contender.String), ","),
		Rows:       slices.Concat(rows...),
	}, errors.Join(err, ctx.Err())
}

func describeMachine(congestion string) string {
	line := func(file, after string) string {
		data, _ := os.ReadFile(file) // What cannot be read stays blank.
		_, rest, _ := strings.Cut(string(data), after)
		value, _, _ := strings.Cut(rest, "\n")
		return strings.Trim(value, ": \t")
	}
	if congestion == "" {
		congestion = line("/proc/sys/net/ipv4/tcp_congestion_control", "")
	}
	kernel, _, _ := strings.Cut(line("/proc/sys/kernel/osrelease", ""), "-")
	return fmt.Sprintf("%d cores of %s (%s), Linux %s with TCP %s, %s.", runtime.NumCPU(),
		line("/proc/cpuinfo", "model name"), runtime.GOARCH, kernel, congestion, runtime.Version())
}
