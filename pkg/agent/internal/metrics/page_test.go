package metrics

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"culvert.dev/culvert/test/testkit"
)

// scrape returns the value of each series, and a zero for each line that gives a type.
func scrape(t *testing.T, handler http.Handler) map[string]float64 {
	answer := httptest.NewRecorder()
	handler.ServeHTTP(answer, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil))
	values := map[string]float64{}
	for line := range strings.SplitSeq(strings.TrimSuffix(answer.Body.String(), "\n"), "\n") {
		if strings.HasPrefix(line, "# TYPE ") {
			values[line] = 0
		} else if last := strings.LastIndex(line, " "); !strings.HasPrefix(line, "# HELP ") {
			values[line[:last]] = testkit.Must(strconv.ParseFloat(line[last+1:], 64))
		}
	}
	return values
}

func TestThePageHasWhatPrometheusLibraryWouldServe(t *testing.T) {
	counts, counter := new(Counts), prometheus.NewCounterVec(prometheus.CounterOpts{Name: "streams_total"}, []string{"outcome"})
	registry := prometheus.NewRegistry()
	registry.MustRegister(counter, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	theirs := promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
	ours := Handler(func(p Page) { p.CounterBy("streams_total", "Streams.", "outcome", counts) })

	for _, outcome := range []string{"Connected", `a "b" \`, "Connected", ""} {
		got, want := scrape(t, ours), scrape(t, theirs)
		if got, want := slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)); !slices.Equal(got, want) {
			t.Fatalf("serves\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		// The others change between two scrapes.
		for _, series := range []string{
			`streams_total{outcome="Connected"}`, fmt.Sprintf("go_info{version=%q}", runtime.Version()), "go_gc_gogc_percent", "go_gc_gomemlimit_bytes",
			"go_sched_gomaxprocs_threads", "process_max_fds", "process_virtual_memory_max_bytes", "process_start_time_seconds",
		} {
			if got[series] != want[series] {
				t.Errorf("%s is %v, want %v", series, got[series], want[series])
			}
		}
		counts.Add(outcome)
		counter.WithLabelValues(outcome).Inc()
	}
}
