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
	"sync"
	"syscall"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// A section measures some rows of the table.
type section struct {
	name    string
	measure func(context.Context, *bench) ([]*report.Row, error)
	turn    turn
}

// A turn says when a section runs, and beside what.
type turn int

const (
	// alone has the processors to itself.
	alone turn = iota
	// background only waits. It runs beside the others, and calls bench.settled
	// once its processes are up.
	background
	// fullLines and thinLines leave the processors mostly idle. The first take
	// turns. The second carry so little that they all run beside those.
	fullLines
	thinLines
	// ownCluster needs the machine without the shared apiserver, and runs last.
	ownCluster
)

// sections lists everything that can be measured, in the table's order.
func sections() []section {
	return []section{
		{name: "throughput", measure: measureThroughput},
		{name: "grpc", measure: measureGRPC},
		{name: "long", measure: measureLongPath},
		{name: "slow", measure: slowLine().measure},
		{name: "cellular-stock", measure: stockLine().measure, turn: fullLines},
		{name: "cellular-bbr", measure: bbrLine().measure, turn: fullLines},
		{name: "cellular-nobbr", measure: noBBRLine().measure, turn: thinLines},
		{name: "cellular-far", measure: farLine().measure, turn: thinLines},
		{name: "fair-short", measure: measureFairness(80 * time.Millisecond), turn: fullLines},
		{name: "fair-deep", measure: measureFairness(500 * time.Millisecond), turn: fullLines},
		{name: "open", measure: measureOpens},
		{name: "stalled", measure: measureStalledReaders},
		{name: "limit", measure: measureStreamLimit},
		{name: "idle", measure: measureIdle, turn: background},
		{name: "fleet", measure: measureFleet, turn: ownCluster},
		{name: "fleet-upgrade", measure: measureUpgrade, turn: ownCluster},
		{name: "members", measure: measureMembers, turn: ownCluster},
		{name: "apiserver-fleet", measure: measureFleetThroughAPIServer, turn: ownCluster},
		{name: "exec", measure: onRealCluster(measureExec), turn: ownCluster},
		{name: "apiserver-stream", measure: onRealCluster(measureStreamThroughAPIServer, "--set", fmt.Sprintf("ports.http=%d,intercept.ports=%[1]d", targetPort)), turn: ownCluster},
		{name: "pods-stream", measure: measurePodStreams},
		{name: "pods-open", measure: measurePodOpens},
		{name: "pods-fleet", measure: measurePodFleet, turn: ownCluster},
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
	rows := flag.String("rows", names(sections(), sectionName), "what to measure; a name's first word stands for all that share it")
	chosen := flag.String("contenders", names(contenders(), contender.String), "whom to measure")
	flag.IntVar(&o.rounds, "rounds", 5, "samples for each figure; the slowest rows take about half as many")
	flag.DurationVar(&o.idle, "idle", idleCycle, "watch idle agents for a whole number of such periods")
	flag.StringVar(&o.congestion, "congestion", "cubic", "the hosts' default TCP congestion control")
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
	if o.idle <= 0 {
		return o, errors.New("-idle: want a time above zero")
	}
	if o.congestion == "" {
		return o, errors.New("-congestion: want a name, such as cubic or bbr")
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
	matches := func(item T, want string) bool { return strings.HasPrefix(name(item)+"-", want+"-") }
	for _, want := range wanted {
		if !slices.ContainsFunc(all, func(item T) bool { return matches(item, want) }) {
			return nil, fmt.Errorf("%q is not one of %s", want, names(all, name))
		}
	}
	return slices.DeleteFunc(all, func(item T) bool {
		return !slices.ContainsFunc(wanted, func(want string) bool { return matches(item, want) })
	}), nil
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

	rows, failures := make([][]*report.Row, len(o.sections)), make([]error, len(o.sections))
	take := func(i int) {
		s := o.sections[i]
		log.Print("measuring: ", s.name)
		start, before := time.Now(), testbed.ReadProcessors()
		if rows[i], failures[i] = s.measure(ctx, b); failures[i] != nil {
			failures[i] = fmt.Errorf("%s: %w", s.name, failures[i])
		}
		log.Printf("%s took %.0f s, with the processors %.0f%% busy", s.name, time.Since(start).Seconds(), testbed.ReadProcessors().BusySince(before))
	}
	each := func(t turn, do func(int)) {
		for i, s := range o.sections {
			if s.turn == t && ctx.Err() == nil {
				do(i)
			}
		}
	}
	var waiting, thin sync.WaitGroup
	each(background, func(i int) {
		ready := make(chan struct{}, 2)
		b.settled = func() { ready <- struct{}{} }
		waiting.Go(func() {
			take(i)
			ready <- struct{}{}
		})
		<-ready
	})
	each(alone, take)
	each(thinLines, func(i int) { thin.Go(func() { take(i) }) })
	each(fullLines, take)
	thin.Wait()
	close(b.foregroundDone)
	waiting.Wait()
	b.stopControlPlane()
	each(ownCluster, take)
	return &report.Results{
		Machine:    describeMachine(o.congestion),
		Contenders: strings.Split(names(o.contenders, contender.String), ","),
		Rows:       slices.Concat(rows...),
	}, errors.Join(errors.Join(failures...), ctx.Err())
}

func describeMachine(congestion string) string {
	line := func(file, after string) string {
		data, _ := os.ReadFile(file) // What cannot be read stays blank.
		_, rest, _ := strings.Cut(string(data), after)
		value, _, _ := strings.Cut(rest, "\n")
		return strings.Trim(value, ": \t")
	}
	kernel, _, _ := strings.Cut(line("/proc/sys/kernel/osrelease", ""), "-")
	return fmt.Sprintf("%d cores of %s (%s), Linux %s with TCP %s as the hosts' default, %s.", runtime.NumCPU(),
		line("/proc/cpuinfo", "model name"), runtime.GOARCH, kernel, congestion, runtime.Version())
}
