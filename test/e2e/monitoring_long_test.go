//go:build e2e && long

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/test/lab"
)

const alertsFile = "charts/culvert/monitoring/alerts.yaml"

// watchingCulvert returns what Prometheus's configuration needs after its other scrape_configs to watch Culvert.
func watchingCulvert(t *testing.T) string {
	_, job, _ := strings.Cut(shipped(t, "config/monitoring/prometheus.yaml"), "scrape_configs:\n")
	return job + "rule_files: [/alerts]\n"
}

func mountAlerts(t *testing.T, prometheus *corev1.Pod) {
	mount(prometheus, "/alerts", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: labFile(t, shipped(t, alertsFile))}})
}

// askPrometheus returns the data of an answer from Prometheus's API.
func askPrometheus[Data any](address string) (Data, error) {
	var answer struct{ Data Data }
	page, err := get(cluster.ControlPlane(), address)
	if err == nil {
		err = json.Unmarshal([]byte(page), &answer)
	}
	return answer.Data, err
}

// testMonitoring is given the API of a Prometheus that watches Culvert.
func testMonitoring(t *testing.T, api string) {
	// A counter has no series before its first event. The scrapers have caused the other kinds.
	check(t, failsWith(tryLogs(t, lab.EdgeB), "share address"))
	wantVerdict(t, draftCSR(t, clientFor(t, cluster.Node(lab.EdgeB).Kubeconfig()), lab.EdgeB).file(t), "Issued")
	if _, err := get(cluster.Site(lab.EdgeA).Host, "http://"+at(cluster.ControlPlane().IPv4(), metricsPort)+"/metrics"); err == nil {
		t.Error("a public address may read the metrics")
	}
	reach(t, lab.EdgeA)

	t.Run("every query of the dashboard has data", func(t *testing.T) { testDashboard(t, api) })
	t.Run("every alert rule is evaluated, and none fires", func(t *testing.T) { testAlertRules(t, api) })
	for c, node := range map[component]string{server: lab.Cloud1, agent: lab.EdgeA} {
		t.Run(fmt.Sprintf("the %s's metrics are in the reference", c), func(t *testing.T) { testMetricsAreDocumented(t, c, node) })
		t.Run(fmt.Sprintf("the %s serves no profiles by default", c), func(t *testing.T) {
			_, err := status(c, node, "/debug/pprof/")
			check(t, failsWith(err, "404"))
		})
	}
}

func testDashboard(t *testing.T, api string) {
	// Grafana would fill in these variables.
	text := shipped(t, "charts/culvert/monitoring/dashboard.json", "$job", "culvert", "$__rate_interval", "1m")
	dashboard := decodeYAML[struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr, LegendFormat string }
		}
	}](t, text)
	var queries int
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries++
			eventually(t, "panel "+panel.Title, func() error {
				data, err := askPrometheus[struct {
					Result []struct{ Metric map[string]string }
				}](api + "query?query=" + url.QueryEscape(target.Expr))
				if err != nil || len(data.Result) == 0 {
					return errors.Join(err, fmt.Errorf("%s gives nothing", target.Expr))
				}
				for _, label := range regexp.MustCompile(`{{(\w+)}}`).FindAllStringSubmatch(target.LegendFormat, -1) {
					if data.Result[0].Metric[label[1]] == "" {
						return fmt.Errorf("its legend needs %s, but the series is %v", label[1], data.Result[0].Metric)
					}
				}
				return nil
			})
		}
	}
	if all := strings.Count(text, `"expr"`); queries == 0 || queries != all {
		t.Errorf("tried %d queries of %d", queries, all)
	}
}

func testAlertRules(t *testing.T, api string) {
	eventually(t, "the rules", func() error {
		data, err := askPrometheus[struct {
			Groups []struct {
				Rules []struct{ Name, Health, LastError, State string }
			}
		}](api + "rules")
		if err != nil || len(data.Groups) != 1 || len(data.Groups[0].Rules) != strings.Count(shipped(t, alertsFile), "- alert:") {
			return errors.Join(err, fmt.Errorf("it has loaded %v", data))
		}
		for _, rule := range data.Groups[0].Rules {
			// Most take minutes to fire, so a pending one counts too. This test has itself caused refusals.
			if rule.Health != "ok" || (rule.State != "inactive" && rule.Name != "CulvertRefusesConnections" && rule.Name != "CulvertDeniesCertificates") {
				return fmt.Errorf("%+v", rule)
			}
		}
		return nil
	})
}

func testMetricsAreDocumented(t *testing.T, c component, node string) {
	page, err := status(c, node, "/metrics")
	check(t, errors.Join(err, contains(page, "culvert_"+string(c))))
	reference := repositoryFile(t, "docs/reference/metrics.md")
	for _, family := range regexp.MustCompile(`(?m)^# HELP (culvert_\w+) (.*)\n# TYPE \w+ (\w+)\n(.*)`).FindAllStringSubmatch(page, -1) {
		name, help, kind, sample := family[1], family[2], family[3], family[4]
		var labels []string
		for _, label := range regexp.MustCompile(`(\w+)="`).FindAllStringSubmatch(sample, -1) {
			labels = append(labels, "`"+label[1]+"`")
		}
		if row := fmt.Sprintf("| `%s` | %s | %s | %s |", name, kind, strings.Join(labels, ", "), help); !strings.Contains(reference, row) {
			t.Errorf("the reference lacks the row %s", row)
		}
	}
}
