package chart_test

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"culvert.dev/culvert/test/prereq"
	"culvert.dev/culvert/test/testkit"
)

const alertsFile, alertTestsFile = chartDir + "/monitoring/alerts.yaml", "testdata/alerts.yaml"

func TestAlertsFireOnFaultsAndNotOtherwise(t *testing.T) {
	alerts, tests := string(read(t, alertsFile)), string(read(t, alertTestsFile))
	page := string(read(t, root+"/docs/monitoring.md"))
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(alerts, -1) {
		want(t, alert[1]+" fires in a test", strings.Contains(tests, `alertname="`+alert[1]+`"`), true)
		want(t, alert[1]+" is in docs/monitoring.md", strings.Contains(page, "`"+alert[1]+"`"), true)
	}
	prereq.Tools(t, "promtool")
	run(t, "promtool", "check", "rules", alertsFile)
	run(t, "promtool", "test", "rules", alertTestsFile)
}

// customResource is an object of the Prometheus Operator.
type customResource[Spec any] struct {
	metav1.TypeMeta
	Metadata metav1.ObjectMeta
	Spec     Spec
}

// monitoringObject renders the chart's monitoring objects, and returns the one of a kind.
func monitoringObject[T any](t *testing.T, values, kind string) (object T) {
	t.Helper()
	out, err := template(t, values, "--show-only=templates/monitoring.yaml")
	testkit.Check(t, err)
	for document := range strings.SplitSeq(string(out), "\n---\n") {
		if strings.Contains(document, "\nkind: "+kind+"\n") {
			testkit.Check(t, yaml.UnmarshalStrict([]byte(document), &object))
			return object
		}
	}
	t.Fatalf("there is no %s in:\n%s", kind, out)
	return object
}

func TestServiceMonitorLeadsToTheServers(t *testing.T) {
	const values = `{monitoring: {serviceMonitor: true, labels: {release: "a: b"}}, server: {listen: {metrics: 20004}}}`
	service := monitoringObject[corev1.Service](t, values, "Service")
	monitor := monitoringObject[customResource[struct {
		JobLabel  string
		Selector  metav1.LabelSelector
		Endpoints []struct{ Port string }
	}]](t, values, "ServiceMonitor")
	want(t, "the user's label", monitor.Metadata.Labels["release"], "a: b")
	want(t, "job", service.Labels[monitor.Spec.JobLabel], "culvert")
	want(t, "port's name", monitor.Spec.Endpoints[0].Port, service.Spec.Ports[0].Name)
	want(t, "port", service.Spec.Ports[0].Port, 20004)

	plain, selector := render(t, ""), labels.SelectorFromSet(monitor.Spec.Selector.MatchLabels)
	want(t, "pods", service.Spec.Selector, get[*appsv1.DaemonSet](t, plain, "culvert-server").Spec.Selector.MatchLabels)
	for _, each := range append(all[*corev1.Service](plain), &service) {
		want(t, "scraping "+each.Name, selector.Matches(labels.Set(each.Labels)), each == &service)
	}
}

func TestRulesAndDashboardReachTheClusterUnchanged(t *testing.T) {
	_, values, _ := strings.Cut(string(read(t, root+"/docs/monitoring.md")), "# values.yaml\n")
	values, _, _ = strings.Cut(values, "```")
	rules, err := yaml.YAMLToJSON(read(t, alertsFile))
	testkit.Check(t, err)
	want(t, "rules", string(monitoringObject[customResource[json.RawMessage]](t, values, "PrometheusRule").Spec), string(rules))

	dashboard := monitoringObject[corev1.ConfigMap](t, values, "ConfigMap")
	want(t, "the sidecar's label", dashboard.Labels["grafana_dashboard"], "1")
	want(t, "dashboard", dashboard.Data["culvert.json"], string(read(t, chartDir+"/monitoring/dashboard.json")))
}
