//go:build e2e && long

package e2e

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"culvert.dev/culvert/test/lab"
)

var (
	soakDuration = flag.Duration("soak.duration", 10*time.Minute, "how long TestSoak causes faults; it always causes each kind")
	soakSeed     = flag.Uint64("soak.seed", 1, "decides TestSoak's faults and the content of its streams")
)

// The replica and the agent that are never killed, nor upgraded in the second half, so that a leak has time to show.
var survivors = map[component]string{server: lab.Cloud1, agent: lab.EdgeA}

type soak struct {
	*testing.T
	random  *rand.Rand
	traffic *soakTraffic
	raw     *rawTraffic
	// twinVisits counts the connections to a cloud machine that has edge-a's address.
	twinVisits *atomic.Int32

	killed       map[types.UID]bool
	certificates map[component]map[string]bool // the serial numbers that the survivors have had
	outcomes     map[string]*faultOutcome
}

type faultOutcome struct {
	recoveries []time.Duration
	broken     int64
}

// A fault returns once it is over, and says what it was.
type fault struct {
	cause func(*soak) (name string)
	// endsStreams is true if a process that holds streams dies. No other fault may end one.
	endsStreams bool
}

var faults = []fault{
	{func(s *soak) string { return s.kill(agent, s.pick(lab.EdgeB, lab.EdgeC)) }, true},
	{func(s *soak) string { return s.kill(server, lab.Cloud2) }, true},
	{func(s *soak) string { return s.cut("link silent", "drop") }, false},
	{func(s *soak) string { return s.cut("link reset", "tcp flags & rst == 0 reject with tcp reset") }, false},
	{(*soak).flushRules, false},
	{(*soak).restartAPIServer, false},
	{(*soak).restartWithoutAPIServer, true},
}

var upgrades = []fault{
	{func(s *soak) string { return s.upgrade("servers upgraded", server) }, false},
	{func(s *soak) string { return s.upgrade("agents upgraded", agent) }, false},
	{func(s *soak) string { return s.upgrade("servers and agents upgraded", server, agent) }, false},
}

// TestSoak is run by "make soak".
func TestSoak(t *testing.T) {
	begin(t)
	restoreAPIServer(t)
	undo(t, startOverWithANewCA)
	label(t, lab.Cloud2, lab.ControlPlaneLabel, "")
	upgrade(t, "--set", fmt.Sprintf("ports.http={%d}", echoPort), "--set", fmt.Sprintf("intercept.ports={%d}", echoPort),
		"--set", fmt.Sprintf("ports.https={%d,%d}", downloadPort, uploadPort), "--set", "certificates.lifetime=5m",
		"--set", "server.extraArgs={--profiling}", "--set", "agent.extraArgs={--profiling}")
	for _, node := range edgeNodes {
		serveEcho(t, node)
	}
	visits := addTwin(t, lab.EdgeA)
	serve(t, cluster.Host("twin"), fmt.Sprint(":", echoPort), func(net.Conn) { visits.Add(1) })
	s := &soak{
		twinVisits: visits, raw: newRawTraffic(t, lab.Cloud1, lab.Cloud2),
		T: t, random: rand.New(rand.NewPCG(*soakSeed, 0)), traffic: newSoakTraffic(*soakSeed, lab.Cloud1, lab.Cloud2),
		killed: map[types.UID]bool{}, certificates: map[component]map[string]bool{server: {}, agent: {}}, outcomes: map[string]*faultOutcome{},
	}
	s.noteCertificates()
	kubectl(t, "annotate", "--overwrite", "--namespace", lab.Namespace, "secret", "culvert-ca", "culvert.dev/rotate="+time.Now().String())
	defer s.report()

	first := s.rounds(*soakDuration/2, slices.Concat(faults, upgrades))
	pods := slices.Concat(readyPods(t, server, survivors[server]), readyPods(t, agent, survivors[agent]))
	// This round starts whatever a process starts only once, so "before" is measured after it.
	first += s.rounds(0, faults)
	before := s.footprints()
	rest := s.rounds(*soakDuration-first, faults)
	after := s.footprints()
	t.Logf("seed %d: faults for %s", *soakSeed, (first + rest).Round(time.Second))

	for c, node := range survivors {
		was, is := before[c], after[c]
		t.Logf("%s: goroutines %v to %v, descriptors %v to %v, heap %.0f to %.0f KiB",
			c, was.goroutines, is.goroutines, was.descriptors, is.descriptors, was.heap/1024, is.heap/1024)
		if is.goroutines > 1.1*was.goroutines || is.descriptors > 1.1*was.descriptors || is.heap > 1.1*was.heap {
			stacks, _ := status(c, node, "/debug/pprof/goroutine?debug=1")
			heap, _ := status(c, node, "/debug/pprof/heap?debug=1")
			t.Errorf("the %s grew by over 10%%:\n%.20000s\n%.20000s", c, stacks, heap)
		}
	}
	sameProcesses(t, pods)
}

// rounds causes every fault in a random order, and goes on so until the time is up.
func (s *soak) rounds(duration time.Duration, faults []fault) (took time.Duration) {
	check(s.T, cluster.Label(s.Context(), lab.Cloud2, map[string]string{lab.ControlPlaneLabel: ""}))
	awaitLinked(s.T)
	defer s.traffic.run(s.T)()
	defer s.raw.run(s.T)()
	s.traffic.recovered(s.T, time.Now())

	began := time.Now()
	for round := 0; ; round++ {
		for _, i := range s.random.Perm(len(faults)) {
			if took = time.Since(began); round > 0 && took >= duration {
				return took
			}
			s.endure(faults[i])
		}
	}
}

func (s *soak) endure(f fault) {
	broken := s.traffic.broken.Load()
	name := f.cause(s)
	took := s.traffic.recovered(s.T, time.Now())
	awaitLinked(s.T)
	eventually(s.T, "exec after: "+name, func() error { return tryExec(s.T, lab.EdgeA) })
	s.traffic.recovered(s.T, time.Now())
	s.noteCertificates()

	broken = s.traffic.broken.Load() - broken
	s.Logf("%s %s: recovered in %s, %d open streams ended", time.Now().Format(time.TimeOnly), name, took.Round(10*time.Millisecond), broken)
	if broken > 0 && !f.endsStreams {
		s.Errorf("that should have ended none; the last was %v", *s.traffic.lastBreak.Load())
	}
	if s.outcomes[name] == nil {
		s.outcomes[name] = &faultOutcome{}
	}
	outcome := s.outcomes[name]
	outcome.recoveries, outcome.broken = append(outcome.recoveries, took), outcome.broken+broken
}

func (s *soak) pick(names ...string) string { return names[s.random.IntN(len(names))] }

func (s *soak) kill(c component, node string) string {
	pod := awaitPod(s.T, c, node, lab.PodReady)
	if found, err := cluster.Node(node).Signal("culvert-"+string(c), syscall.SIGKILL); !found || err != nil {
		s.Fatalf("killing the %s on %s: found %v, error %v", c, node, found, err)
	}
	if !s.killed[pod.UID] {
		s.killed[pod.UID] = true
		return string(c) + " killed"
	}
	// The kubelet restarts a container at once only the first time.
	check(s.T, cluster.Client.CoreV1().Pods(lab.Namespace).Delete(s.Context(), pod.Name, metav1.DeleteOptions{}))
	return string(c) + " killed, pod replaced"
}

// cut applies a verdict to one node's link for one to six seconds.
func (s *soak) cut(name, verdict string) string {
	node := s.pick(edgeNodes...)
	filterAgent(s.T, node, "meta l4proto tcp "+verdict)
	time.Sleep(time.Second + time.Duration(s.random.Int64N(int64(5*time.Second))))
	check(s.T, cluster.Site(node).Heal(s.Context()))
	return name
}

// upgrade returns once the old pods have gone, and with them any stream that they had yet to cut.
func (s *soak) upgrade(name string, components ...component) string {
	began, values := time.Now(), currentValues
	var old []corev1.Pod
	for _, c := range components {
		pods, err := cluster.Client.CoreV1().Pods(lab.Namespace).List(s.Context(), metav1.ListOptions{LabelSelector: "app.kubernetes.io/component=" + string(c)})
		check(s.T, err)
		old = append(old, pods.Items...)
		values = append(values, "--set-string", fmt.Sprintf("%s.podAnnotations.soak=%d", c, len(values)))
	}
	upgradeNoWait(s.T, values...)
	for _, pod := range old {
		eventually(s.T, pod.Name+" to go", func() error {
			_, err := cluster.Client.CoreV1().Pods(lab.Namespace).Get(s.Context(), pod.Name, metav1.GetOptions{})
			return failsWith(err, "not found")
		})
	}
	// A connection that was opening when an earlier fault killed a server may be reset only now.
	if cut := s.raw.lastCut.Load(); cut != nil && cut.began.After(began) {
		s.Errorf("%s, and %s", name, cut.story)
	}
	return name
}

func (s *soak) flushRules() string {
	flushRules(s.T, s.pick(lab.Cloud1, lab.Cloud2))
	return "rules flushed"
}

func (s *soak) restartAPIServer() string {
	check(s.T, cluster.StartAPIServer(s.Context(), currentAPIServer))
	return "apiserver restarted"
}

func (s *soak) restartWithoutAPIServer() string {
	pod := awaitPod(s.T, server, lab.Cloud2, lab.PodReady)
	if s.killed[pod.UID] {
		replacePod(s.T, server, lab.Cloud2)
		pod = awaitPod(s.T, server, lab.Cloud2, lab.PodReady)
	}
	s.killed[pod.UID] = true
	check(s.T, cluster.StopAPIServer(s.Context()))
	restartServerAlone(s.T, lab.Cloud2)
	flushRules(s.T, lab.Cloud2)
	s.restartAPIServer()
	return "server restarted and flushed without an apiserver"
}

func (s *soak) noteCertificates() {
	for c, node := range survivors {
		s.certificates[c][certificateOf(s.T, c, node).SerialNumber.String()] = true
	}
}

// footprints leaves one replica, so that each time it leads and holds every link.
func (s *soak) footprints() map[component]footprint {
	check(s.T, cluster.Unlabel(s.Context(), lab.Cloud2, lab.ControlPlaneLabel))
	eventually(s.T, "one idle replica", func() (err error) {
		for name, want := range map[string]float64{"leader": 1, "links": 3, "replicas": 0, "streams_open": 0} {
			if got := metric(s.T, server, lab.Cloud1, "culvert_server_"+name); got != want {
				err = errors.Join(err, fmt.Errorf("%s is %v, want %v", name, got, want))
			}
		}
		return err
	})
	// The least of several samples leaves out a renewal or a probe that is under way,
	// and the connection buffers that a server holds for about 30 s after a fault.
	least := map[component]footprint{}
	for range 8 {
		time.Sleep(6 * time.Second)
		for c, node := range survivors {
			now := measureFootprint(s.T, c, node)
			if was, ok := least[c]; ok {
				now = footprint{min(was.goroutines, now.goroutines), min(was.descriptors, now.descriptors), min(was.heap, now.heap)}
			}
			least[c] = now
		}
	}
	return least
}

func (s *soak) report() {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nfault\ttimes\tmedian recovery\tlongest\topen streams ended")
	for _, name := range slices.Sorted(maps.Keys(s.outcomes)) {
		times := slices.Sorted(slices.Values(s.outcomes[name].recoveries))
		fmt.Fprintf(table, "%s\t%d\t%.1f s\t%.1f s\t%d\n", name, len(times), times[len(times)/2].Seconds(), times[len(times)-1].Seconds(), s.outcomes[name].broken)
	}
	table.Flush()
	s.Log(text.String())
	s.Logf("renewals: %d of the server's certificate, %d of the agent's", len(s.certificates[server])-1, len(s.certificates[agent])-1)

	wrongBytes, wrongNodes := s.traffic.wrongBytes.Load(), s.traffic.wrongNodes.Load()
	s.Logf("%d streams echoed %d MB: %d wrong bytes, %d streams to the wrong node", s.traffic.streams.Load(), s.traffic.bytes.Load()/1e6, wrongBytes, wrongNodes)
	s.Logf("%d connections reached the machine that shares an edge address", s.twinVisits.Load())
	s.raw.report(s.T)
	if wrongBytes+wrongNodes > 0 || s.twinVisits.Load() > 0 {
		s.Fail()
	}
}
