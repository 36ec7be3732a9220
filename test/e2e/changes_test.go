//go:build e2e

package e2e

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/test/lab"
)

// Each helper here changes the cluster until the test, or subtest, ends.

// What the running tests have changed, so that a subtest returns to its parent's state.
var (
	currentValues    []string
	currentAPIServer lab.APIServer
)

// upgrade applies the chart with only these values, such as "--set", "ports.http={8080}", and waits until all are linked.
func upgrade(t *testing.T, helmArgs ...string) {
	t.Helper()
	upgradeNoWait(t, helmArgs...)
	awaitLinked(t)
}

// upgradeNoWait is upgrade for values with which some pod is not meant to become ready.
func upgradeNoWait(t *testing.T, helmArgs ...string) {
	t.Helper()
	restoreRelease(t)
	currentValues = helmArgs
	check(t, cluster.ApplyChart(t.Context(), helmArgs...))
}

// restoreRelease brings the release back to its present values when the test ends, even if it was uninstalled.
func restoreRelease(t *testing.T) {
	previous := currentValues
	undo(t, func(ctx context.Context) error {
		currentValues = previous
		return cluster.ApplyChart(ctx, previous...)
	})
}

// useAPIServer restarts the apiserver with another configuration.
func useAPIServer(t *testing.T, a lab.APIServer) {
	t.Helper()
	restoreAPIServer(t)
	currentAPIServer = a
	check(t, cluster.StartAPIServer(t.Context(), a))
}

// stopAPIServer stops the apiserver. The test may start it again with cluster.StartAPIServer.
func stopAPIServer(t *testing.T) {
	t.Helper()
	restoreAPIServer(t)
	check(t, cluster.StopAPIServer(t.Context()))
}

func restoreAPIServer(t *testing.T) {
	previous := currentAPIServer
	undo(t, func(ctx context.Context) error {
		currentAPIServer = previous
		return cluster.StartAPIServer(ctx, previous)
	})
}

// byName makes the apiserver dial kubelets by name, looked up at Service
// culvert-dns behind the search list of an ordinary pod.
func byName(t *testing.T) {
	t.Helper()
	useAPIServer(t, lab.APIServer{DNS: searchingDNS(serviceIP(t, "culvert-dns"))})
}

func searchingDNS(nameserver netip.Addr) *corev1.PodDNSConfig {
	return &corev1.PodDNSConfig{
		Nameservers: []string{nameserver.String()},
		Searches:    []string{"kube-system.svc.cluster.local", "svc.cluster.local", "cluster.local"},
		Options:     []corev1.PodDNSConfigOption{{Name: "ndots", Value: new("5")}},
	}
}

// addNode joins a real node. It does not wait for its agent.
func addNode(t *testing.T, spec lab.NodeSpec) *lab.Node {
	t.Helper()
	undo(t, cluster.Node(spec.Name).Remove)
	node, err := cluster.AddNode(t.Context(), spec)
	check(t, err)
	return node
}

// addHost adds a host that is not a node.
func addHost(t *testing.T, name string, network lab.Network) *lab.Host {
	t.Helper()
	undo(t, cluster.Host(name).Remove)
	host, err := cluster.AddHost(t.Context(), name, network)
	check(t, err)
	return host
}

// label sets a label on a Node.
func label(t *testing.T, node, key, value string) {
	t.Helper()
	restoreLabel(t, node, key)
	check(t, cluster.Label(t.Context(), node, map[string]string{key: value}))
}

// unlabel removes a label from a Node.
func unlabel(t *testing.T, node, key string) {
	t.Helper()
	restoreLabel(t, node, key)
	check(t, cluster.Unlabel(t.Context(), node, key))
}

func restoreLabel(t *testing.T, node, key string) {
	t.Helper()
	object, err := cluster.Client.CoreV1().Nodes().Get(t.Context(), node, metav1.GetOptions{})
	check(t, err)
	previous, had := object.Labels[key]
	undo(t, func(ctx context.Context) error {
		if had {
			return cluster.Label(ctx, node, map[string]string{key: previous})
		}
		return cluster.Unlabel(ctx, node, key)
	})
}

// addReplica labels a cloud node as control plane, and waits for the server there.
func addReplica(t *testing.T, node string) {
	t.Helper()
	label(t, node, lab.ControlPlaneLabel, "")
	awaitPod(t, server, node, lab.PodReady)
}

// filter applies nftables rules on a host, such as a node's NAT router. The test may end them early with host.Heal.
func filter(t *testing.T, host *lab.Host, rules ...string) {
	t.Helper()
	undo(t, host.Heal)
	check(t, host.Filter(t.Context(), rules...))
}

// configure runs one command of ip(8) on a host now, and another when the test ends.
func configure(t *testing.T, host *lab.Host, change, reverse string) {
	t.Helper()
	check(t, host.IP(t.Context(), change))
	undo(t, func(ctx context.Context) error { return host.IP(ctx, reverse) })
}

// sysctl changes one of a host's network settings.
func sysctl(t *testing.T, host *lab.Host, name, value string) {
	t.Helper()
	previous, err := host.Run(t.Context(), "cat", "/proc/sys/net/"+name)
	undo(t, func(context.Context) error { return host.Sysctl(name, previous) })
	check(t, errors.Join(err, host.Sysctl(name, value)))
}
