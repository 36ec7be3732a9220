package report

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

const (
	panelWidth = 490
	labelWidth = 100
	barWidth   = 320
	lineHeight = 22
	columns    = 2
)

// SVG draws a panel of bars for each charted row: the median, and a line from
// the lowest sample to the highest.
func (r *Results) SVG() string {
	rows := slices.DeleteFunc(slices.Clone(r.Rows), func(row *Row) bool { return row.Chart == "" })
	panelHeight := (len(r.Contenders) + 3) * lineHeight
	width, height := columns*panelWidth, (len(rows)+columns-1)/columns*panelHeight+lineHeight/2

	var out strings.Builder
	fmt.Fprintf(&out, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1f2328">`+"\n", width, height)
	fmt.Fprintf(&out, `<rect width="%d" height="%d" fill="#fff"/>`+"\n", width, height)
	for i, row := range rows {
		fmt.Fprintf(&out, `<g transform="translate(%d %d)">`+"\n", i%columns*panelWidth+12, i/columns*panelHeight+lineHeight)
		row.draw(&out, r.Contenders)
		out.WriteString("</g>\n")
	}
	out.WriteString("</svg>\n")
	return out.String()
}

func (r *Row) draw(out *strings.Builder, contenders []string) {
	fmt.Fprintf(out, `<text font-weight="bold">%s</text>`+"\n", html.EscapeString(r.Title))
	fmt.Fprintf(out, `<text y="17" fill="#59636e">%s, %s is better</text>`+"\n", html.EscapeString(r.Unit), r.Chart)
	longest := 1e-9
	for _, samples := range r.Samples {
		longest = max(longest, slices.Max(samples))
	}
	x := func(value float64) float64 { return labelWidth + barWidth*value/longest }

	y := lineHeight / 2
	for _, name := range contenders {
		samples := r.Samples[name]
		if len(samples) == 0 {
			continue
		}
		y += lineHeight
		colour := "#b6bfc9"
		if name == Subject {
			colour = "#2f81f7"
		}
		median, low, high := Median(samples), slices.Min(samples), slices.Max(samples)
		fmt.Fprintf(out, `<text y="%d">%s</text>`, y+12, html.EscapeString(name))
		fmt.Fprintf(out, `<rect x="%d" y="%d" width="%.1f" height="16" fill="%s"/>`, labelWidth, y, x(median)-labelWidth, colour)
		fmt.Fprintf(out, `<path d="M%.1f %dH%.1f" stroke="#1f2328"/>`, x(low), y+8, x(high))
		fmt.Fprintf(out, `<text x="%.1f" y="%d">%s</text>`+"\n", x(high)+6, y+12, number(median))
	}
}
