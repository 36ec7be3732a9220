//go:build e2e && long

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/test/lab"
)

// A footprint is what a process holds after collecting its garbage.
type footprint struct{ goroutines, descriptors, heap float64 }

// measureFootprint reads profiles where a metric would count the measuring too: the goroutines
// that gather a page of metrics, and the megabyte that compressing it leaves behind.
func measureFootprint(t *testing.T, c component, node string) footprint {
	t.Helper()
	liveHeap := func() float64 { return profileFigure(t, c, node, "heap?gc=1&debug=1", "\n# HeapAlloc = ") }
	liveHeap() // Pooled buffers outlive one collection.
	return footprint{
		heap:        liveHeap(),
		goroutines:  profileFigure(t, c, node, "goroutine?debug=1", "goroutine profile: total "),
		descriptors: metric(t, c, node, "process_open_fds"),
	}
}

// profileFigure returns the number that follows the label in a profile's text.
func profileFigure(t *testing.T, c component, node, profile, label string) float64 {
	t.Helper()
	text, err := status(c, node, "/debug/pprof/"+profile)
	check(t, err)
	_, rest, _ := strings.Cut(text, label)
	var figure float64
	if _, err := fmt.Sscan(rest, &figure); err != nil {
		t.Fatalf("the %s's profile %s has no number after %q: %v", c, profile, label, err)
	}
	return figure
}

// near notices a goroutine or descriptor left by one in a thousand requests, or about 100 bytes left by each.
func (f footprint) near(start footprint) bool {
	return f.goroutines <= start.goroutines+5 && f.descriptors <= start.descriptors+5 && f.heap <= start.heap+1<<20
}

func TestLongRequestsLeakNothing(t *testing.T) {
	const node, unlinked, openPort, closedPort = lab.EdgeA, lab.EdgeB, 9400, 9401
	begin(t)
	upgrade(t, "--set", fmt.Sprintf("ports.http={%d,%d}", openPort, closedPort), "--set", fmt.Sprintf("intercept.ports={%d,%d}", openPort, closedPort),
		"--set", "server.extraArgs={--profiling}", "--set", "agent.extraArgs={--profiling}")
	startExporter(t, node, openPort)
	blockAgent(t, unlinked)

	plain, direct := plainDoorClient(), cluster.ControlPlane().HTTPClient()
	kubelets := kubeletClient(t, cluster.ControlPlane(), serviceIP(t, "culvert"), "scraper", "system:masters")
	byAddress := func(port uint16) string { return "http://" + at(cluster.Host(node).IPv4(), port) }
	named := func(node string, port uint16) string { return fmt.Sprintf("http://%s:%d", node, port) }
	readLog := func(node string) error {
		log, err := fetch(kubelets, kubeletLogURL(node))
		return greeting(node, log, err)
	}
	abandon := func(client *http.Client, url string) error {
		response, err := client.Get(url + "/endless")
		if err != nil {
			return err
		}
		_, err = response.Body.Read(make([]byte, 1))
		return errors.Join(err, response.Body.Close())
	}

	// Each kind of request has its share of every twenty.
	var round []func() error
	for _, kind := range []struct {
		share int
		do    func() error
	}{
		{2, func() error {
			log, err := cluster.Client.CoreV1().Pods(metav1.NamespaceDefault).GetLogs(lab.PodOn(node), &corev1.PodLogOptions{}).DoRaw(t.Context())
			return greeting(node, string(log), err)
		}},
		{2, func() error { return readLog(node) }},
		{5, func() error { return scrapeExporter(direct, byAddress(openPort)) }},
		{5, func() error { return scrapeExporter(plain, named(node, openPort)) }},
		{1, func() error { return abandon(direct, byAddress(openPort)) }},
		{1, func() error { return abandon(plain, named(node, openPort)) }},
		{1, func() error {
			return failsWith(scrapeExporter(direct, byAddress(closedPort)), "cannot connect to port")
		}},
		{1, func() error {
			return failsWith(scrapeExporter(plain, named(node, closedPort)), "cannot connect to port")
		}},
		{1, func() error { return failsWith(scrapeExporter(plain, named(unlinked, openPort)), "no agent linked") }},
		{1, func() error { return failsWith(readLog(unlinked), "no agent linked") }},
	} {
		// This also starts what is started once, such as the apiserver's pooled connection.
		eventually(t, "each kind of request to get its answer", kind.do)
		for range kind.share {
			round = append(round, kind.do)
		}
	}

	sides := map[component]string{server: lab.Cloud1, agent: node}
	start := map[component]footprint{}
	for side, on := range sides {
		start[side] = measureFootprint(t, side, on)
	}

	began := time.Now()
	requests, ctx := errgroup.WithContext(t.Context())
	requests.SetLimit(50)
	for i := 0; i < 10000 && ctx.Err() == nil; i++ {
		requests.Go(round[i%len(round)])
	}
	check(t, requests.Wait())
	t.Logf("the requests took %s", time.Since(began).Round(time.Second))

	for side, on := range sides {
		var now footprint
		within(t, time.Minute, fmt.Sprintf("the %s to return to %+v", side, start[side]), func() error {
			if now = measureFootprint(t, side, on); !now.near(start[side]) {
				stacks, _ := status(side, on, "/debug/pprof/goroutine?debug=1")
				return fmt.Errorf("it holds %+v:\n%.3000s", now, stacks)
			}
			return nil
		})
		t.Logf("the %s holds %+v", side, now)
	}
}
