// Package imports_test holds the packages to the rules in docs/architecture.md.
package imports_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const (
	module = "culvert.dev/culvert/"
	shared = module + "pkg/internal/"
	server = module + "pkg/server/internal/"
)

// list returns the words that go list prints for a template.
func list(t *testing.T, template, packages string) []string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", "list", "-buildvcs=false", "-f", template, packages).CombinedOutput()
	if err != nil {
		t.Fatalf("listing the imports of %s: %v\n%s", packages, err, out)
	}
	return strings.Fields(string(out))
}

func TestAConnectionGoesOneWayThroughTheServer(t *testing.T) {
	// Go forbids a cycle, so a package that imports the next cannot be imported back.
	way := []string{server + "door", server + "proxy", server + "links", shared + "link"}
	for i, from := range way[:len(way)-1] {
		if !slices.Contains(list(t, `{{join .Imports " "}}`, from), way[i+1]) {
			t.Errorf("%s does not import %s", from, way[i+1])
		}
	}
	for _, door := range []string{server + "door", server + "konnectivity"} {
		if slices.Contains(list(t, `{{join .Imports " "}}`, door), server+"links") {
			t.Errorf("%s imports links, but a door reaches an agent only through the proxy", door)
		}
	}
}

func TestForbiddenImports(t *testing.T) {
	way := []string{server + "door", server + "proxy", server + "links"}
	for _, rule := range []struct {
		roots     []string
		why       string
		forbidden []string
	}{
		{[]string{server + "access", server + "cluster", server + "report"}, "what a connection's way relies on knows nothing of it", way},
		{[]string{shared + "link"}, "the link knows nothing of Kubernetes", []string{"k8s.io", "sigs.k8s.io"}},
		{[]string{shared + "..."}, "what is shared knows no program", []string{module + "pkg/server", module + "pkg/agent", module + "pkg/plugin"}},
		{[]string{module + "cmd/culvert-agent"}, "edge devices are small and may be stolen", []string{
			module + "pkg/server",
			"github.com/coreos/go-iptables", "github.com/google/nftables", "github.com/miekg/dns", "github.com/vishvananda/netlink", "google.golang.org/grpc",
		}},
		{[]string{module + "cmd/culvert-agent"}, "the plugin's libraries are large", []string{module + "pkg/plugin", "k8s.io/cli-runtime"}},
		{[]string{module + "cmd/culvert-agent"}, "each would add megabytes to an idle agent's memory; use the packages kube and metrics", []string{
			"k8s.io/client-go/kubernetes", "k8s.io/client-go/gentype", "k8s.io/client-go/tools/cache", "k8s.io/client-go/discovery", "k8s.io/client-go/applyconfigurations",
			"github.com/prometheus/client_golang", "google.golang.org/protobuf",
		}},
		{[]string{module + "cmd/kubectl-culvert"}, "the typed clients double the build of each platform", []string{"k8s.io/client-go/kubernetes/typed"}},
		{[]string{module + "cmd/kubectl-culvert"}, "the plugin speaks to no agent", []string{shared + "link"}},
		{[]string{module + "cmd/kubectl-culvert"}, "the plugin runs on other systems than Linux", []string{"github.com/vishvananda/netlink", "github.com/coreos/go-iptables"}},
		{[]string{module + "cmd/..."}, "a host's inotify instances may be used up, so files are polled", []string{"github.com/fsnotify", "k8s.io/utils/inotify"}},
		{[]string{module + "cmd/..."}, "programs link no test code", []string{
			"testing", "go.uber.org/goleak", "pgregory.net/rapid", module + "test", "github.com/google/go-containerregistry",
		}},
	} {
		for _, root := range rule.roots {
			for _, imported := range list(t, `{{join .Deps " "}}`, root) {
				if slices.ContainsFunc(rule.forbidden, func(forbidden string) bool { return strings.HasPrefix(imported+"/", forbidden+"/") }) {
					t.Errorf("%s imports %s, but %s", root, imported, rule.why)
				}
			}
		}
	}
}
