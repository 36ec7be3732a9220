// Package report holds the benchmark's results, judges them against their
// targets, and presents them as a table and a chart. Every sample is kept, and
// everything shown is computed from the samples.
package report

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
)

// Subject is the contender that targets apply to.
const Subject = "culvert"

// Results is one run.
type Results struct {
	Machine    string   `json:"machine"`
	Contenders []string `json:"contenders"`
	Rows       []*Row   `json:"rows"`
}

// Row is one measure, with one sample for each contender and round.
type Row struct {
	Title   string               `json:"title"`
	Unit    string               `json:"unit"`
	Targets []Target             `json:"targets,omitempty"`
	Chart   Better               `json:"chart,omitempty"` // set for the rows that are drawn
	Samples map[string][]float64 `json:"samples"`

	mu sync.Mutex
}

// Better says which way a charted row is read.
type Better string

// The values of Better.
const (
	Higher Better = "higher"
	Lower  Better = "lower"
)

// Target bounds the subject's median: by Limit itself, or by Limit times the
// best median among the contenders named in Of.
type Target struct {
	AtLeast bool     `json:"atLeast"`
	Limit   float64  `json:"limit"`
	Of      []string `json:"of,omitempty"`
}

// AtLeast returns a lower bound.
func AtLeast(limit float64, of ...string) Target { return Target{AtLeast: true, Limit: limit, Of: of} }

// AtMost returns an upper bound.
func AtMost(limit float64, of ...string) Target { return Target{Limit: limit, Of: of} }

// NewRow returns a row without samples.
func NewRow(title, unit string, targets ...Target) *Row {
	return &Row{Title: title, Unit: unit, Targets: targets, Samples: map[string][]float64{}}
}

// Add records a sample. It is safe for concurrent use.
func (r *Row) Add(contender string, value float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.Samples[contender] = append(r.Samples[contender], math.Round(value*1e4)/1e4)
}

// Median returns the middle of values, or NaN if there are none.
func Median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Percentile returns the least of values that percent of them do not exceed.
// There must be one.
func Percentile(values []float64, percent int) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)*percent-1)/100]
}

// Verdict is what became of a target.
type Verdict string

// The values of Verdict.
const (
	Met      Verdict = "met"
	Missed   Verdict = "MISSED"
	Unjudged Verdict = "not judged" // a contender that it needs did not run
)

// Judge returns the figure that the target bounds, and whether it holds.
func (r *Row) Judge(t Target) (float64, Verdict) {
	figure := Median(r.Samples[Subject])
	if len(t.Of) > 0 {
		var others []float64
		for _, name := range t.Of {
			others = append(others, Median(r.Samples[name]))
		}
		if t.AtLeast {
			figure /= slices.Max(others)
		} else {
			figure /= slices.Min(others)
		}
	}
	switch {
	case math.IsNaN(figure):
		return figure, Unjudged
	case t.AtLeast && figure >= t.Limit, !t.AtLeast && figure <= t.Limit:
		return figure, Met
	default:
		return figure, Missed
	}
}

// Summary counts the verdicts.
func (r *Results) Summary() string {
	count := map[Verdict]int{}
	for _, row := range r.Rows {
		for _, target := range row.Targets {
			_, verdict := row.Judge(target)
			count[verdict]++
		}
	}
	parts := []string{fmt.Sprintf("Targets: %d met", count[Met]), fmt.Sprintf("%d missed", count[Missed])}
	if count[Unjudged] > 0 {
		parts = append(parts, fmt.Sprintf("%d not judged", count[Unjudged]))
	}
	return strings.Join(parts, ", ") + "."
}

// Save writes the results as JSON.
func (r *Results) Save(path string) error {
	data, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(data, '\n'), 0o644)
}

// Load reads what Save wrote.
func Load(path string) (*Results, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	results := &Results{}
	if err := json.Unmarshal(data, results); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return results, nil
}
