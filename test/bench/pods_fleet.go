package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
	"culvert.dev/culvert/test/fleet"
	"culvert.dev/culvert/test/lab"
)

const podsOnNode = 10

// podsRun is the large fleet, first with no pods and a server that follows none, and then with them.
type podsRun struct {
	*bench
	culvertFleet
	table
	audit fleet.Audit
	pods  []fleet.Pod
}

// measurePodFleet is what 100,000 pods cost a server, and that they cost the agents nothing.
func measurePodFleet(ctx context.Context, b *bench) (_ []*report.Row, err error) {
	if _, ok := b.subject(); !ok {
		return nil, nil
	}
	p := &podsRun{bench: b, audit: fleet.Audit(b.dir)}
	defer func() { err = errors.Join(err, p.culvertFleet.close(err)) }()
	if err := p.prepare(ctx); err != nil {
		return nil, err
	}
	without, err := p.restartAndRest(ctx, "no pods")
	if err != nil {
		return p.rows, err
	}
	log.Print("pods: making the Pods")
	var size int
	if p.pods, size, err = p.AddPods(ctx, p.nodes, podsOnNode); err != nil {
		return p.rows, err
	}
	log.Printf("pods: each takes %d bytes in etcd", size)
	if err := p.AddServices(ctx, p.nodes, p.pods); err != nil {
		return p.rows, err
	}
	p.server.ReachPods()
	with, err := p.restartAndRest(ctx, "100,000 pods")
	if err != nil {
		return p.rows, err
	}
	const title = "10,000 agents, 100,000 pods over none: the server's "
	p.row(title+"resident memory", "ratio", report.AtMost(1.5)).Add(report.Subject, with.resident/without.resident)
	p.row(title+"live heap and stacks", "ratio").Add(report.Subject, with.live/without.live)
	err = errors.Join(p.measureChurn(ctx), p.countWatches())
	return p.rows, err
}

func (p *podsRun) prepare(ctx context.Context) (err error) {
	o := fleet.Options{Name: "bench-large", Pods: true}
	if o.APIServer.Flags, err = p.audit.Flags(); err != nil {
		return err
	}
	if err := p.culvertFleet.start(ctx, p.bench, o); err != nil {
		return err
	}
	log.Print("pods: making the Nodes")
	if err := p.populate(ctx, largeFleet); err != nil {
		return err
	}
	log.Print("pods: linking")
	return p.link(ctx)
}

// restartAndRest gives both states the same past: a new process that lists all and takes every agent.
func (p *podsRun) restartAndRest(ctx context.Context, state string) (footprint, error) {
	log.Print("pods: restart with ", state)
	add := func(what, unit string, value float64) {
		p.row("10,000 agents, "+state+": "+what, unit).Add(report.Subject, value)
	}
	killed := time.Now()
	if _, err := p.restart(ctx); err != nil {
		return footprint{}, err
	}
	if len(p.pods) > 0 {
		if err := lab.Await(ctx, "a pod to answer", func(ctx context.Context) error { return p.askPod(ctx, p.pods[0].Address, time.Second) }); err != nil {
			return footprint{}, err
		}
	}
	add("a killed server serves all again", "s", time.Since(killed).Seconds())
	peak, err := p.process.PeakResident()
	if err := errors.Join(err, testbed.Sleep(ctx, settleTime)); err != nil {
		return footprint{}, err
	}
	add("the server's peak resident memory until then", "MiB", mebibytes(peak))

	used, err := p.cpuDuring(func() error { return testbed.Sleep(ctx, twoHeartbeats) })
	if err != nil {
		return footprint{}, err
	}
	idle, err := p.memory(ctx, p.profiles, fmt.Sprint(len(p.pods), "-pods"))
	if err != nil {
		return footprint{}, err
	}
	add("the idle server's CPU", "millicores", milliseconds(used)/twoHeartbeats.Seconds())
	add("the idle server's resident memory", "MiB", mebibytes(int64(idle.resident)))
	add("the idle server's live heap and stacks", "MiB", mebibytes(int64(idle.live)))
	return idle, p.askSome(ctx)
}

// askSome shows that the server knows the pods. Each takes an entry in the kernel's
// one table of neighbours, which holds about a thousand.
func (p *podsRun) askSome(ctx context.Context) error {
	return fleet.Each(ctx, min(len(p.pods), 200), func(ctx context.Context, _ int) error {
		return p.askPod(ctx, p.pods[rand.N(len(p.pods))].Address, openLimit)
	})
}

func (p *podsRun) askPod(ctx context.Context, address netip.Addr, dialLimit time.Duration) error {
	return p.askByAddress(ctx, fleet.Pod{Name: "pod " + address.String(), Address: address}, netip.AddrPortFrom(address, fleet.PodPort), dialLimit)
}

// measureChurn replaces pods at a steady rate, and times every fifth new one. The slowest
// has the target too, as a server may be slow only now and then.
func (p *podsRun) measureChurn(ctx context.Context) error {
	const churnTime = 25 * time.Second
	const perSecond, state = 20, " while 20 pods a second are replaced"
	log.Print("pods: churn")
	fresh := p.row("A new pod among 100,000 answers,"+state, "s", report.AtMost(1))
	replace := func(ctx context.Context, i int) error {
		if err := p.Client.CoreV1().Pods(lab.Namespace).Delete(ctx, p.pods[i*podsOnNode].Name, *metav1.NewDeleteOptions(0)); err != nil {
			return err
		}
		address, timed := fleet.PodAddress(i, 200), i%5 == 0
		took, err := timeNewPod(ctx, p.Client, p.nodes[i], address, func() error {
			if !timed {
				return nil
			}
			return p.askPod(ctx, address, synLimit)
		})
		if timed {
			fresh.Add(report.Subject, took.Seconds())
		}
		return err
	}
	start, pace := time.Now(), rate.NewLimiter(perSecond, 1)
	used, err := p.cpuDuring(func() error {
		return fleet.Each(ctx, int(churnTime*perSecond/time.Second), func(ctx context.Context, i int) error {
			return errors.Join(pace.Wait(ctx), replace(ctx, i))
		})
	})
	took := time.Since(start)
	resident, residentErr := p.process.Resident()
	if err := errors.Join(err, residentErr); err != nil {
		return err
	}
	p.row("A new pod among 100,000 answers,"+state+": the slowest", "s", report.AtMost(1)).Add(report.Subject, slices.Max(fresh.Samples[report.Subject]))
	if took > churnTime*11/10 {
		return fmt.Errorf("replacing pods took %s, not %s: the machine is too busy", took, churnTime)
	}
	p.row("10,000 agents, 100,000 pods: the server's CPU"+state, "millicores").Add(report.Subject, milliseconds(used)/took.Seconds())
	p.row("10,000 agents, 100,000 pods: the server's resident memory after 25 s of that", "MiB").Add(report.Subject, mebibytes(resident))
	return nil
}

// countWatches reads the apiserver's audit log, which also holds what it refused.
func (p *podsRun) countWatches() error {
	servers, serversErr := p.audit.Calls(time.Time{}, fleet.ServerUser)
	agents, agentsErr := p.audit.Calls(time.Time{}, fleet.AgentUser)
	if err := errors.Join(serversErr, agentsErr); err != nil {
		return err
	}
	if len(agents) == 0 || !slices.ContainsFunc(servers, func(c fleet.Call) bool { return c.Verb == "watch" && c.ObjectRef.Resource == "pods" }) {
		return errors.New("the audit log lacks the agents' calls, or the server's watch of pods")
	}
	agents = slices.DeleteFunc(agents, func(c fleet.Call) bool {
		return c.Verb != "list" && c.Verb != "watch" && c.ObjectRef.Resource != "pods"
	})
	p.row("10,000 agents, 100,000 pods: the agents' lists, watches and calls about pods", "calls", report.AtMost(0)).Add(report.Subject, float64(len(agents)))
	return nil
}
