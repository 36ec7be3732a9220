package report

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"culvert.dev/culvert/test/testkit"
)

func sampleRow() *Row {
	row := NewRow("Speed <fast>", "MB/s", AtLeast(2, "slow", "slower"))
	row.Chart = Higher
	for name, samples := range map[string][]float64{Subject: {90, 300, 100}, "slow": {40, 60}, "slower": {20}} {
		for _, sample := range samples {
			row.Add(name, sample)
		}
	}
	return row
}

func TestJudge(t *testing.T) {
	for _, c := range []struct {
		target  Target
		figure  float64
		verdict Verdict
	}{
		{AtLeast(100), 100, Met},
		{AtMost(99), 100, Missed},
		{AtLeast(2, "slow", "slower"), 2, Met},
		{AtLeast(2.1, "slow", "slower"), 2, Missed},
		{AtMost(4, "slow", "slower"), 5, Missed},
	} {
		if figure, verdict := sampleRow().Judge(c.target); figure != c.figure || verdict != c.verdict {
			t.Errorf("%+v: got %v, %s; want %v, %s", c.target, figure, verdict, c.figure, c.verdict)
		}
	}
	if _, verdict := sampleRow().Judge(AtLeast(1, "slow", "absent")); verdict != Unjudged {
		t.Errorf("against a contender that did not run: got %s", verdict)
	}
}

func TestPercentile(t *testing.T) {
	for count, want := range map[int]float64{1: 1, 99: 99, 100: 99, 101: 100, 1000: 990} {
		var values []float64
		for i := range count {
			values = append(values, float64(count-i))
		}
		if got := Percentile(values, 99); got != want {
			t.Errorf("of 1 to %d: got %v, want %v", count, got, want)
		}
	}
}

func TestPublishReplacesOnlyTheTable(t *testing.T) {
	dir := t.TempDir()
	page := filepath.Join(dir, "performance.md")
	testkit.Check(t, os.WriteFile(page, []byte("above\n"+beginMark+"stale\n"+endMark+"below\n"), 0o600))
	results := &Results{Machine: "A machine.", Contenders: []string{Subject, "slow", "slower"}, Rows: []*Row{sampleRow()}}
	testkit.Check(t, results.Publish(dir))
	saved, err := Load(filepath.Join(dir, "performance.json"))
	testkit.Check(t, err)
	got, _ := os.ReadFile(page)
	if want := "above\n" + beginMark + saved.Markdown() + endMark + "below\n"; string(got) != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
	if want := "| 100 <sub>90–300</sub> | 50 <sub>40–60</sub> | 20 | ≥ 2 × the better of slow and slower: 2, met |"; !strings.Contains(string(got), want) {
		t.Errorf("no %q in:\n%s", want, got)
	}
	if err := xml.Unmarshal([]byte(saved.SVG()), new(struct{})); err != nil {
		t.Errorf("the chart is not XML: %v", err)
	}
}
