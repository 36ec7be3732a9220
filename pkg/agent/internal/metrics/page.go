// Package metrics writes an agent's metrics in Prometheus's text format.
//
// The server uses Prometheus's own library. With the protobuf runtime that it
// brings, that would be a tenth of an idle agent's memory, for two metrics.
package metrics

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"sync"
)

// Handler serves the Go runtime's and the process's metrics, and those that own adds.
func Handler(own func(Page)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		page := Page{w}
		own(page)
		page.addRuntime()
		page.addMemory()
		page.addProcess()
	})
}

// Page is the answer to one scrape.
type Page struct{ out io.Writer }

// Gauge adds a value that may go up or down.
func (p Page) Gauge(name, help string, value float64) {
	p.begin(name, "gauge", help)
	p.sample(name, value)
}

// Counter adds a value that only grows.
func (p Page) Counter(name, help string, value float64) {
	p.begin(name, "counter", help)
	p.sample(name, value)
}

// CounterBy adds a counter for each value of a label that has been counted.
func (p Page) CounterBy(name, help, label string, counts *Counts) {
	counts.mu.Lock()
	counted := maps.Clone(counts.byValue)
	counts.mu.Unlock()
	if len(counted) > 0 {
		p.begin(name, "counter", help)
	}
	for _, value := range slices.Sorted(maps.Keys(counted)) {
		p.sample(labelled(name, label, value), counted[value])
	}
}

func (p Page) begin(name, kind, help string) {
	_, _ = fmt.Fprintf(p.out, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", name, help, kind)
}

func (p Page) sample(series string, value float64) { _, _ = fmt.Fprintln(p.out, series, value) }

// labelled names a series. For printable text, Go's quoting is Prometheus's.
func labelled(name, label, value string) string { return fmt.Sprintf("%s{%s=%q}", name, label, value) }

// Counts counts events by a label's value. The zero value is ready, and safe for concurrent use.
type Counts struct {
	mu      sync.Mutex
	byValue map[string]float64
}

// Add counts one event.
func (c *Counts) Add(value string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byValue == nil {
		c.byValue = map[string]float64{}
	}
	c.byValue[value]++
}
