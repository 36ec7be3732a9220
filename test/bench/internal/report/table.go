package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// Text presents rows for a terminal.
func Text(rows []*Row, contenders []string) string {
	var out strings.Builder
	for _, row := range rows {
		fmt.Fprintf(&out, "\n%s\n", row.heading())
		for _, name := range contenders {
			samples := row.Samples[name]
			if len(samples) == 0 {
				continue
			}
			line := fmt.Sprintf("  %-13s %8s  %-16s", name, number(Median(samples)), spread(samples))
			if ratio := Median(row.Samples[Subject]) / Median(samples); name != Subject && ratio < math.Inf(1) {
				line += fmt.Sprintf(" %s is %s ×", Subject, number(ratio))
			}
			fmt.Fprintln(&out, strings.TrimRight(line, " "))
		}
		for _, target := range row.Targets {
			fmt.Fprintf(&out, "  target %s\n", row.describe(target))
		}
	}
	return out.String()
}

// Markdown presents the results as one table.
func (r *Results) Markdown() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s\n\n| Measure | %s | Target: result |\n|---|%s---|\n",
		r.Machine, strings.Join(r.Contenders, " | "), strings.Repeat("--:|", len(r.Contenders)))
	for _, row := range r.Rows {
		cells := []string{row.heading()}
		for _, name := range r.Contenders {
			cells = append(cells, cell(row.Samples[name]))
		}
		var verdicts []string
		for _, target := range row.Targets {
			verdicts = append(verdicts, row.describe(target))
		}
		fmt.Fprintf(&out, "| %s | %s |\n", strings.Join(cells, " | "), strings.Join(verdicts, "<br>"))
	}
	fmt.Fprintf(&out, "\n%s\n", r.Summary())
	return out.String()
}

func (r *Row) heading() string { return fmt.Sprintf("%s (%s)", r.Title, r.Unit) }

func (r *Row) describe(t Target) string {
	bound := fmt.Sprintf("≤ %g", t.Limit)
	if t.AtLeast {
		bound = fmt.Sprintf("≥ %g", t.Limit)
	}
	switch len(t.Of) {
	case 0:
	case 1:
		bound += " × " + t.Of[0]
	default:
		bound += " × the better of " + strings.Join(t.Of, " and ")
	}
	figure, verdict := r.Judge(t)
	if verdict == Unjudged {
		return fmt.Sprintf("%s: %s", bound, verdict)
	}
	return fmt.Sprintf("%s: %s, %s", bound, number(figure), verdict)
}

func cell(samples []float64) string {
	if len(samples) == 0 {
		return ""
	}
	if span := spread(samples); span != "" {
		return fmt.Sprintf("%s <sub>%s</sub>", number(Median(samples)), span)
	}
	return number(Median(samples))
}

func spread(samples []float64) string {
	low, high := number(slices.Min(samples)), number(slices.Max(samples))
	if low == high {
		return ""
	}
	return low + "–" + high
}

// number shows three significant digits, and never an exponent.
func number(v float64) string {
	if v == math.Trunc(v) || v >= 100 {
		return fmt.Sprintf("%.0f", v)
	}
	return fmt.Sprintf("%.*f", min(3, 2-int(math.Floor(math.Log10(math.Abs(v))))), v)
}
