package chart_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"culvert.dev/culvert/test/testkit"
)

func templateOf(t *testing.T, chart, values string) string {
	t.Helper()
	dependOn(t, chart)
	out, err := helm(t, values, "template", "culvert", chart, "--kube-version=1.34.0")
	if err != nil {
		t.Fatalf("%v with:\n%s", err, values)
	}
	return string(out)
}

func wantSame(t *testing.T, chart, typed, clean string) {
	t.Helper()
	got, wanted := strings.Split(templateOf(t, chart, typed), "\n"), strings.Split(templateOf(t, chart, clean), "\n")
	for i := range min(len(got), len(wanted)) {
		if got[i] != wanted[i] {
			t.Fatalf("got %q, want %q, with:\n%s", got[i], wanted[i], typed)
		}
	}
	want(t, "lines", len(got), len(wanted))
}

func TestValuesAsTypedEqualCleanOnes(t *testing.T) {
	quotedScalars := regexp.MustCompile(`: (\d+|true|false)([,}\n])`).ReplaceAllString(everything, `: " $1 "$2`)
	for typed, clean := range map[string]string{
		quotedScalars: everything,
		`{dns: {enabled: "False"}, egress: {enabled: "false"}, members: {enabled: "yes"}}`:               `{dns: {enabled: false}, members: {enabled: true}}`,
		`{ports: {kubelet: "", kubeletReadOnly: "0"}, intercept: {enabled: ""}}`:                         "",
		`{server: {address: [" WSS://10.0.0.10/Link/", null]}, agent: {apiServer: "HTTPS://Api:6443 "}}`: `{server: {address: "wss://10.0.0.10/Link/"}, agent: {apiServer: "https://Api:6443"}}`,
		`{server: {kind: daemonset, service: {type: "nodeport "}}, link: {viaAPIServer: Never}}`:         `{server: {service: {type: NodePort}}, link: {viaAPIServer: never}}`,
		`{edgeSelector: " a=b ", image: {registry: "example.com ", tag: " v2"}}`:                         `{edgeSelector: a=b, image: {registry: example.com, tag: v2}}`,
		`server: {nodeSelector: {k8s.io/cloud: true}, podAnnotations: {size: 10000000}}`:                 `server: {nodeSelector: {k8s.io/cloud: "true"}, podAnnotations: {size: "10000000"}}`,
		`{server: {nodeSelector: {k8s.io/cloud: }}, link: {viaAPIServer: off}}`:                          `{server: {nodeSelector: {k8s.io/cloud: ""}}, link: {viaAPIServer: never}}`,
		`link: {resumeWindow: 3600}`:                `link: {resumeWindow: 3600s}`,
		`link: {resumeWindow: " 5 Min 30 seconds"}`: `link: {resumeWindow: 5m30s}`,
		`server: {drainTimeout: 0}`:                 `server: {drainTimeout: 0s}`,
		`agent: {drainTimeout: "5 minutes"}`:        `agent: {drainTimeout: 5m}`,
		`link: {resumeWindow: ""}`:                  "",
		`certificates: {lifetime: 7d}`:              `certificates: {lifetime: 168h}`,
	} {
		wantSame(t, chartDir, typed, clean)
	}

	hash := strings.Repeat("a", 64)
	wantSame(t, memberChartDir,
		`{name: "shop ", replicas: "1", hub: {address: ["WSS://hub/Link/", null], caHash: SHA256:`+strings.ToUpper(hash)+`}, join: {token: "t\n"},
		  image: {pullPolicy: ifnotpresent, registry: " example.com"}, podLabels: {a: true}}`,
		`{name: shop, replicas: 1, hub: {address: "wss://hub/Link/", caHash: sha256:`+hash+`}, join: {token: t},
		  image: {registry: example.com}, podLabels: {a: "true"}}`)
}

func TestAKeyLeftEmptyHasItsDefault(t *testing.T) {
	// Each chart's own values, less the keys for which empty means none.
	none := regexp.MustCompile(`(?m)^ *(?:priorityClassName:.*|tolerations:\n.*|resources:(?:\n *(?:requests|limits|cpu|memory):.*)*)\n`)
	keys := func(chart string) string { return none.ReplaceAllString(string(read(t, chart+"/defaults.yaml")), "") }
	values := regexp.MustCompile(`(?m): .*$`)

	wantSame(t, chartDir, values.ReplaceAllString(keys(chartDir), ":"), "")
	wantSame(t, chartDir, "server:\nagent:\ndns:\nports:\nlink:\nimage:\nmonitoring:\nlimits:\n", "")
	_, optional, _ := strings.Cut(keys(memberChartDir), "\njoin:")
	required, _, _ := strings.Cut(joining, "join:")
	wantSame(t, memberChartDir, required+"join:"+values.ReplaceAllString(optional, ":"), required)

	pod := render(t, "agent: {resources: null, tolerations: null, priorityClassName: null}").pod(t, "culvert-agent")
	want(t, "resources, tolerations and class", len(pod.Containers[0].Resources.Limits)+len(pod.Tolerations)+len(pod.PriorityClassName), 0)
}

func TestEveryTemplateTidiesFirst(t *testing.T) {
	templates, err := filepath.Glob(root + "/charts/*/templates/[^_]*")
	if err != nil || len(templates) == 0 {
		t.Fatal("found no templates: ", err)
	}
	for _, file := range templates {
		want(t, file, regexp.MustCompile(`^{{- include "\w+\.tidy" \. -}}`).Match(read(t, file)), true)
	}
}

func TestChartsAsDependenciesWithACondition(t *testing.T) {
	parent := t.TempDir()
	testkit.Check(t, os.CopyFS(parent+"/charts", os.DirFS(root+"/charts")))
	write(t, parent+"/Chart.yaml", `{apiVersion: v2, name: platform, version: 1.0.0, dependencies: [
  {name: culvert, version: "*", condition: culvert.enabled}, {name: culvert-member, version: "*", condition: culvert-member.enabled}]}`)
	member := strings.ReplaceAll(joining, "\n", "\n  ")

	r := decode(t, []byte(templateOf(t, parent, "global: {a: b}\nculvert: {enabled: true, ports: {kubelet: '11250', http: null}}\nculvert-member:"+member+"enabled: true")))
	want(t, "the server's port", flags(r.container(t, "culvert-server").Args)["kubelet-port"], "11250")
	want(t, "the member's name", flags(r.container(t, "culvert").Args)["name"], "shop-1")
	want(t, "turned off", strings.TrimSpace(templateOf(t, parent, "{culvert: {enabled: false}, culvert-member: {enabled: false}}")), "")
}
