package docs_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// Metrics are read from the source, since a running program shows only those that have a value.
// The end-to-end tests hold the page to what real programs serve.

type metric struct {
	kind, help string
	labels     []string
}

func writeMetrics(t *testing.T, p *page) {
	p.paragraph("# Metrics")
	p.paragraph("Both programs also serve Go's and the process's. [Monitoring](../monitoring.md#labels) lists the labels' values.")
	var rows [][]string
	metrics := declaredMetrics(t)
	for _, name := range slices.Sorted(maps.Keys(metrics)) {
		m := metrics[name]
		rows = append(rows, []string{code(name), m.kind, code(strings.Join(slices.Sorted(slices.Values(m.labels)), "`, `")), m.help})
	}
	p.table([]string{"Metric", "Type", "Labels", "Meaning"}, rows)
}

func TestEveryMetricThatIsNamedExists(t *testing.T) {
	metrics := declaredMetrics(t)
	pages, err := filepath.Glob(root + "/docs/*.md")
	check(t, err)
	for _, file := range append(pages, root+"/charts/culvert/monitoring/alerts.yaml", root+"/charts/culvert/monitoring/dashboard.json") {
		file = strings.TrimPrefix(file, root+"/")
		for _, name := range regexp.MustCompile(`\bculvert_(server|agent)_\w+`).FindAllString(read(t, file), -1) {
			if _, exists := metrics[name]; !exists {
				t.Errorf("%s names %s, which no program has", file, name)
			}
		}
	}
}

func declaredMetrics(t *testing.T) map[string]metric {
	metrics := map[string]metric{}
	check(t, filepath.WalkDir(root+"/pkg", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for _, call := range find[*ast.CallExpr](file) {
			if method, ok := strings.CutPrefix(types.ExprString(call.Fun), "page."); ok && filepath.Dir(path) == filepath.Join(root, "pkg/agent") {
				kind := strings.ToLower(strings.TrimSuffix(method, "By"))
				metrics[text(call.Args[0])] = metric{kind, text(call.Args[1]), labelNames(call.Args[2 : len(call.Args)-1])}
			} else if kind, fields := metricOptions(call); kind != "" {
				found := metricsOf(file, call, kind, fields)
				if len(found) == 0 {
					t.Errorf(`%s: cannot read the metric %s; give Name and Help as literals, or a local function that takes (name, help, labels) and adds a prefix`,
						path, types.ExprString(fields["Name"]))
				}
				maps.Copy(metrics, found)
			}
		}
		return nil
	}))
	return metrics
}

// metricOptions reads a call such as prometheus.NewGauge(prometheus.GaugeOpts{...}). For any other, kind is empty.
func metricOptions(call *ast.CallExpr) (kind string, fields map[string]ast.Expr) {
	if len(call.Args) == 0 {
		return "", nil
	}
	options, ok := call.Args[0].(*ast.CompositeLit)
	if !ok {
		return "", nil
	}
	match := regexp.MustCompile(`^prometheus\.(\w+)Opts$`).FindStringSubmatch(types.ExprString(options.Type))
	if match == nil {
		return "", nil
	}
	fields = map[string]ast.Expr{}
	for _, field := range find[*ast.KeyValueExpr](options) {
		fields[types.ExprString(field.Key)] = field.Value
	}
	return strings.ToLower(match[1]), fields
}

// metricsOf returns the one metric that a constructor's call makes, or those of each call to the local function around it.
func metricsOf(file *ast.File, constructor *ast.CallExpr, kind string, fields map[string]ast.Expr) map[string]metric {
	switch name := fields["Name"].(type) {
	case *ast.BasicLit:
		return map[string]metric{text(name): {kind, text(fields["Help"]), labelNames(append(constructor.Args[1:], fields["ConstLabels"]))}}
	case *ast.BinaryExpr:
		metrics := map[string]metric{}
		for _, helper := range find[*ast.AssignStmt](file) {
			if !slices.Contains(find[*ast.CallExpr](helper), constructor) {
				continue
			}
			for _, call := range find[*ast.CallExpr](file) {
				if types.ExprString(call.Fun) == types.ExprString(helper.Lhs[0]) && len(call.Args) >= 2 {
					metrics[text(name.X)+text(call.Args[0])] = metric{kind, text(call.Args[1]), labelNames(call.Args[2:])}
				}
			}
		}
		return metrics
	}
	return nil
}

// labelNames reads strings, lists of strings, and the keys of maps.
func labelNames(arguments []ast.Expr) (names []string) {
	for _, argument := range arguments {
		switch argument := argument.(type) {
		case *ast.BasicLit:
			names = append(names, text(argument))
		case *ast.KeyValueExpr:
			names = append(names, text(argument.Key))
		case *ast.CompositeLit:
			names = append(names, labelNames(argument.Elts)...)
		}
	}
	return names
}

// text returns a string literal's value, and any other expression as it is written.
func text(expression ast.Expr) string {
	if literal, ok := expression.(*ast.BasicLit); ok {
		if value, err := strconv.Unquote(literal.Value); err == nil {
			return value
		}
	}
	return types.ExprString(expression)
}

func find[T ast.Node](below ast.Node) (found []T) {
	for node := range ast.Preorder(below) {
		if wanted, ok := node.(T); ok {
			found = append(found, wanted)
		}
	}
	return found
}
