//go:build e2e

package e2e

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/test/lab"
)

func refusedAtOnce(t *testing.T, node string, request func() error) {
	t.Helper()
	began := time.Now()
	check(t, failsWith(request(), "node "+node+" has no agent"))
	inTime(t, 2*time.Second, "the refusal", time.Since(began))
}

func TestNodeWithoutAnAgent(t *testing.T) {
	begin(t)
	refused := func(t *testing.T) {
		refusedAtOnce(t, lab.EdgeA, func() error { return tryExec(t, lab.EdgeA) })
		refusedAtOnce(t, lab.EdgeA, func() error { return tryLogs(t, lab.EdgeA) })
	}
	reach(t, lab.EdgeA) // The apiserver keeps the connection that it made for logs.
	// The firewall lets the open link be, and keeps any later agent from making one.
	site, noNewLinks := cluster.Site(lab.EdgeA), fmt.Sprintf("tcp dport %d tcp flags syn reject", linkPort)
	filter(t, site.Host, noNewLinks)
	blocked := replacePod(t, agent, lab.EdgeA)

	t.Run("both sides say what is wrong", func(t *testing.T) {
		address := at(cluster.ControlPlane().IPv4(), linkPort)
		awaitLog(t, agent, lab.EdgeA, address, "connection refused")
		_, err := status(agent, lab.EdgeA, "/readyz")
		check(t, failsWith(err, "503"))
		if lab.PodReady(awaitPod(t, agent, lab.EdgeA, running)) {
			t.Error("the agent's pod is ready without a link")
		}
		if got := metric(t, server, lab.Cloud1, "culvert_server_edge_nodes", `state="unlinked"`); got != 1 {
			t.Errorf("the server counts %v unlinked nodes, want 1", got)
		}
		if got := linkedNodes(t, lab.Cloud1); got[lab.EdgeA] || !got[lab.EdgeB] || len(got) != 3 {
			t.Errorf("/links says %v", got)
		}
	})

	t.Run("by address, verifying kubelets", refused)
	awaitEvent(t, lab.EdgeA, "NoAgent", "node edge-a has no agent")
	awaitLog(t, server, lab.Cloud1, "node edge-a has no agent")
	useAPIServer(t, lab.APIServer{SkipKubeletVerification: true})
	t.Run("by address, not verifying", func(t *testing.T) {
		refused(t)
		check(t, failsWith(tryExec(t, lab.EdgeB), "edge-b and edge-c", "by-name mode"))
	})
	// This is the resolver configuration that the documentation recommends.
	useAPIServer(t, lab.APIServer{SkipKubeletVerification: true, DNS: &corev1.PodDNSConfig{
		Nameservers: []string{serviceIP(t, "culvert-dns").String(), cluster.Router().IPv4().String()},
		Options:     []corev1.PodDNSConfigOption{{Name: "timeout", Value: new("1")}},
	}})
	t.Run("by name, not verifying", func(t *testing.T) {
		refusedAtOnce(t, lab.EdgeA, func() error { return tryLogs(t, lab.EdgeA) })
		check(t, tryLogs(t, lab.EdgeB))
		reach(t, lab.Cloud2)
		// Such an apiserver sends no server name for exec, so the most that a door can do is say so.
		check(t, failsWith(tryExec(t, lab.EdgeB), "names no node", "--kubelet-certificate-authority"))
	})

	check(t, site.Heal(t.Context()))
	eventually(t, "the agent to link by itself", func() error { return tryLogs(t, lab.EdgeA) })
	sameProcess(t, blocked)

	// A killed agent looks like a cut link, so connections that are already open
	// wait for it to resume. Only new ones are refused at once.
	t.Run("after it was killed", func(t *testing.T) {
		filter(t, site.Host, noNewLinks)
		_, err := cluster.Node(lab.EdgeA).Signal("culvert-agent", syscall.SIGKILL)
		check(t, err)
		within(t, 2*time.Second, "the refusal", func() error {
			err := askKubelet(t, cluster.ControlPlane(), cluster.Host(lab.EdgeA).IPv4(), "", lab.EdgeA)
			return failsWith(err, "node edge-a has no agent")
		})
	})
}
