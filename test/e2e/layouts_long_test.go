//go:build e2e && long

package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"culvert.dev/culvert/test/lab"
)

func TestLongIPv6OnlyNode(t *testing.T) {
	begin(t)
	const name = "edge-v6"
	_, cloud := lab.PublicAddress()
	upgrade(t, "--set-string", "server.address="+cloud.String(), "--set-string", "agent.apiServer="+at(cloud, lab.APIServerPort))
	awaitPublished(t, at(cloud, linkPort))
	addNode(t, lab.NodeSpec{Name: name, Edge: true, IPv6Only: true})
	awaitPod(t, agent, name, lab.PodReady)
	awaitLinked(t)
	awaitLog(t, agent, name, fmt.Sprintf("address=%q", at(cloud, linkPort)))

	t.Run("by address", func(t *testing.T) { reach(t, name) })
	t.Run("by name", func(t *testing.T) {
		byName(t)
		reach(t, name, lab.EdgeB)
	})
}

func TestLongNftablesAlone(t *testing.T) {
	begin(t)
	const modern = "cloud-3"
	addNode(t, lab.NodeSpec{Name: modern, NFTablesProxy: true})
	addReplica(t, modern)
	hosts, edge := []string{lab.Cloud1, modern}, cluster.Host(lab.EdgeA)
	works := func(t *testing.T) {
		t.Helper()
		awaitLinked(t)
		reach(t, lab.EdgeA)
		for _, address := range []netip.Addr{edge.IPv4(), edge.IPv6()} {
			check(t, askKubelet(t, cluster.Host(modern), address, "", lab.EdgeA))
		}
		eventually(t, "the Service", func() error {
			return askKubelet(t, cluster.Host(modern), serviceIP(t, "culvert"), lab.EdgeB, lab.EdgeB)
		})
	}
	works(t)

	t.Run("native", func(t *testing.T) {
		upgrade(t, "--set", "intercept.backend=native")
		works(t)
		for _, host := range hosts {
			left := slices.DeleteFunc(traces(t, host), func(trace string) bool { return strings.Contains(trace, "247247") }) // Every backend has those routes.
			if !slices.Equal(left, []string{"table ip culvert", "table ip6 culvert"}) {
				t.Errorf("%s has %q", host, left)
			}
		}
		unlabel(t, modern, lab.ControlPlaneLabel)
		eventually(t, "a host that is no longer selected to lose its tables", func() error { return noTrace(t, modern) })
	})
	works(t)
	if left := traces(t, lab.Cloud1); slices.Contains(left, "table ip culvert") || !slices.Contains(left, "culvert-v4") {
		t.Errorf("back with iptables, the host has %q", left)
	}
}

func TestLongUnprivilegedDeployment(t *testing.T) {
	begin(t)
	t.Run("serves scrapers", testDeployment)
	awaitLinked(t) // The DaemonSet is back.
}

func testDeployment(t *testing.T) {
	const (
		cloudLabel = "node-restriction.kubernetes.io/cloud"
		nodePort   = 30262
	)
	hosts := []string{lab.Cloud1, lab.Cloud2}
	for _, host := range hosts {
		label(t, host, cloudLabel, "true")
	}
	upgradeNoWait(t, "--set", "server.kind=Deployment,server.replicas=2", "--set-json", fmt.Sprintf(`server.nodeSelector={%q: "true"}`, cloudLabel),
		"--set", fmt.Sprint("server.service.type=NodePort,server.service.nodePort=", nodePort))
	for _, host := range hosts {
		eventually(t, "the server on "+host, func() error {
			pod := awaitPod(t, server, host, lab.PodReady)
			if security := pod.Spec.Containers[0].SecurityContext; pod.Spec.HostNetwork || !*security.RunAsNonRoot || len(security.Capabilities.Add) > 0 {
				return fmt.Errorf("%s has privileges", pod.Name)
			}
			return nil
		})
	}
	eventually(t, "nothing to be intercepted", func() error { return noTrace(t, lab.Cloud1) })
	for _, node := range []string{lab.EdgeB, lab.EdgeC} {
		awaitLog(t, agent, node, fmt.Sprintf(`:%d" replica=`, nodePort))
	}

	// Each host's scraper comes to the replica beside it, so both serve every node.
	scrapers := slices.DeleteFunc(hostCallers(t, hosts...), func(c *hostCaller) bool { return !c.byName() })
	eventually(t, "scrapes by name", func() error { return scrapeAll(scrapers) })
	check(t, scrapeAll(scrapers))
}
