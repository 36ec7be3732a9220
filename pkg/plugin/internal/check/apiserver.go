package check

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"culvert.dev/culvert/pkg/plugin/internal/apiserver"
)

func (f *facts) gatherAPIServers(ctx context.Context) (err error) {
	if f.apiservers, err = apiserver.Find(ctx, f.client, f.all); err == nil && f.culvert.ServesEgress() {
		err = f.gatherLockouts(ctx)
	}
	return err
}

func (f *facts) judgeAPIServers(v *verdict) string {
	var ways []string
	for _, a := range f.apiservers {
		if way := f.judgeAPIServer(v, a); !slices.Contains(ways, way) {
			ways = append(ways, way)
		}
	}
	f.judgeLockouts(v)
	if len(ways) == 0 {
		return "its settings cannot be seen, as it is no pod on a control-plane node; the request below tests them"
	}
	return "it dials kubelets " + strings.Join(ways, ", and elsewhere ")
}

func (f *facts) judgeAPIServer(v *verdict, a apiserver.Settings) (way string) {
	const byAddress = "put InternalIP first in --kubelet-preferred-address-types"
	record := v.warnUnless(f.suspectSettings(arrived), v.failHost)
	switch {
	case a.EgressFile != "":
		if !f.culvert.ServesEgress() {
			record("EgressNotServed", a.Node, "the apiserver has an egress selector, but Culvert serves none",
				"set the chart's egress.enabled, or take --egress-selector-config-file off the apiserver")
		}
		return "through the egress selector"
	case !a.PrefersNames():
		if !f.culvert.Intercepts() {
			record("NotIntercepted", a.Node, "the apiserver dials kubelets by address, but Culvert intercepts nothing",
				"set the chart's intercept.enabled with a DaemonSet, or have the apiserver dial by name (docs/modes.md)")
		}
		return "by address"
	case a.Nameserver == "":
		record("NoDNSConfig", a.Node, "the apiserver has Hostname first in --kubelet-preferred-address-types, but no dnsConfig, so it does not ask Culvert for nodes' names",
			fmt.Sprintf("%s; or give its pod dnsPolicy: None and dnsConfig: {nameservers: [%s]} (docs/modes.md)", byAddress, f.dnsAddress()))
	}
	if !a.VerifiesKubelets {
		// Culvert's refusal may be the very harm that this does.
		v.warnUnless(f.suspectSettings(succeeded), v.failHost)("KubeletsNotVerified", a.Node, "the apiserver dials by name but does not verify kubelets, so an exec does not say which node it is for",
			"give it --kubelet-certificate-authority (docs/modes.md), or "+byAddress)
	}
	return "by name"
}

func succeeded(err error) bool { return err == nil }

// arrived is also true of a request that Culvert refused, since that found its way there.
func arrived(err error) bool { return err == nil || fromCulvert(err) }

// suspectSettings is false if a request to an edge node proves that unusual settings,
// such as a resolver of the user's own, work. A request shows only the apiserver
// that took it, so it speaks for the others only if they are alike.
func (f *facts) suspectSettings(proves func(error) bool) bool {
	for _, a := range f.apiservers {
		if first := f.apiservers[0]; a.Nameserver != first.Nameserver || a.Resolves() != first.Resolves() || a.VerifiesKubelets != first.VerifiesKubelets {
			return true
		}
	}
	edges := f.edgeNodes(f.scope)
	for _, node := range edges {
		if err, tried := f.requests[node.Name]; tried && proves(err) {
			return false
		}
	}
	return len(edges) > 0
}
