//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/test/lab"
)

var edgeNodes = []string{lab.EdgeA, lab.EdgeB, lab.EdgeC}

func TestUninstallAndFirstInstall(t *testing.T) {
	begin(t)
	restoreRelease(t)
	if t.Run("uninstalling leaves nothing", testUninstall) {
		testFirstInstall(t)
	}
}

// testUninstall has one server that stops cleanly, and one that was killed.
func testUninstall(t *testing.T) {
	hosts := []string{lab.Cloud1, lab.Cloud2}
	const foreign = "OUTPUT -t nat -m set --match-set foreign dst -j RETURN"
	for _, host := range hosts {
		shell(t, host, "ipset create foreign hash:ip; iptables -A "+foreign)
		undo(t, func(ctx context.Context) error {
			_, err := cluster.Node(host).Run(ctx, "sh", "-ec", "iptables -D "+foreign+"; ipset destroy foreign")
			return err
		})
	}
	addReplica(t, lab.Cloud2)
	killServer(t, lab.Cloud2)

	_, err := lab.Output(cluster.Helm(t.Context(), "uninstall", lab.Release, "--namespace", lab.Namespace))
	check(t, err)
	kubectl(t, "wait", "--namespace", lab.Namespace, "--for=delete", "pod", "--selector=app.kubernetes.io/name=culvert")
	check(t, noTrace(t, lab.Cloud1))

	if noTrace(t, lab.Cloud2) == nil {
		t.Fatal("the killed server left no rules, so there is nothing to try cleanup on")
	}
	for range 2 {
		_, err := cluster.Node(lab.Cloud2).Run(t.Context(), builtProgram(t, "culvert-server"), "cleanup")
		check(t, errors.Join(err, noTrace(t, lab.Cloud2)))
	}
	for _, host := range hosts {
		shell(t, host, "iptables -C "+foreign+"; iptables -t nat -S OUTPUT | grep -q KUBE-SERVICES")
	}
	reach(t, hosts...)
	kubectl(t, "delete", "--namespace", lab.Namespace, "secret/culvert-ca", "configmap/culvert-info", "configmap/culvert-nodes", "lease/culvert-leader")
}

// testFirstInstall starts the agents before any server, and has a person approve the certificates.
func testFirstInstall(t *testing.T) {
	kubectl(t, "delete", "csr", "--all")
	unlabel(t, lab.Cloud1, lab.ControlPlaneLabel)
	upgradeNoWait(t, "--set", "certificates.approval=manual")
	agents := map[string]*corev1.Pod{}
	for _, node := range edgeNodes {
		agents[node] = awaitPod(t, agent, node, running)
	}
	waitsFor := func(c component, node string, reason ...string) {
		t.Helper()
		eventually(t, fmt.Sprintf("the %s to say what it waits for", c), func() error {
			_, err := status(c, node, "/readyz")
			return failsWith(err, append(reason, "503")...)
		})
		awaitLog(t, c, node, reason...)
	}
	waitsFor(agent, lab.EdgeA, "server is running")

	label(t, lab.Cloud1, lab.ControlPlaneLabel, "")
	waitsFor(server, lab.Cloud1, "CSR", "approve")
	kubectl(t, "certificate", "approve", onlyCSR(t, server, lab.Cloud1).Name)
	awaitPod(t, server, lab.Cloud1, lab.PodReady)

	for _, node := range edgeNodes {
		request := onlyCSR(t, agent, node)
		waitsFor(agent, node, request.Name, "approve")
		kubectl(t, "certificate", "approve", request.Name)
	}
	awaitLinked(t)
	reach(t, lab.EdgeA)
	for node, pod := range agents {
		sameProcess(t, pod)
		onlyCSR(t, agent, node)
	}
}

// The new agents are also told the apiserver's address, and cannot use its Service.
func TestOfflineNodeDoesNotStallARollout(t *testing.T) {
	begin(t)
	old := map[string]*corev1.Pod{}
	for _, node := range edgeNodes {
		old[node] = awaitPod(t, agent, node, running)
	}
	offline := cluster.Site(lab.EdgeC)
	filter(t, offline.Host, "drop")
	host := cluster.ControlPlane()
	filter(t, cluster.Site(lab.EdgeA).Host, fmt.Sprintf("ip daddr %s tcp dport %d reject", host.IPv4(), lab.APIServerPort))

	upgradeNoWait(t, "--set-string", "agent.apiServer="+at(host.IPv6(), lab.APIServerPort))
	replaced := func(node string) {
		t.Helper()
		awaitPod(t, agent, node, func(pod *corev1.Pod) bool { return pod.UID != old[node].UID && lab.PodReady(pod) })
	}
	replaced(lab.EdgeA)
	replaced(lab.EdgeB)
	check(t, tryExec(t, lab.EdgeA))

	check(t, offline.Heal(t.Context()))
	replaced(lab.EdgeC)
}
