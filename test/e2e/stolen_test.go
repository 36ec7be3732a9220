//go:build e2e

package e2e

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"culvert.dev/culvert/test/lab"
)

func TestCulvertCertificatesOpenNothingElse(t *testing.T) {
	begin(t)
	host := cluster.ControlPlane()
	for c, node := range map[component]string{agent: lab.EdgeA, server: lab.Cloud1} {
		pair := storedPair(t, stateFile(awaitPod(t, c, node, running), string(c)+".pem"))
		client := &http.Client{Timeout: time.Minute, Transport: &http.Transport{
			DisableKeepAlives: true,
			DialContext:       host.DialContext,
			TLSClientConfig: &tls.Config{
				InsecureSkipVerify: true,
				// Left to itself, a client withholds a certificate from a CA that the other end does not name.
				GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil },
			},
		}}
		for _, address := range []string{at(host.IPv4(), lab.APIServerPort), at(cluster.Host(lab.EdgeA).IPv4(), kubeletPort)} {
			_, err := fetch(client, "https://"+address+"/metrics")
			if err := failsWith(err, "401"); err != nil {
				t.Errorf("the %s's certificate at %s: %v", c, address, err)
			}
		}
	}
}

func TestDeletingANodeRevokesItsCertificate(t *testing.T) {
	begin(t)
	a := newLooseAgent(t, "retired", true)
	a.start(t)
	eventually(t, "the tunnel", a.ask)
	open, old := a.hold(t), storedPair(t, a.stateFile()).Leaf

	check(t, cluster.Client.CoreV1().Nodes().Delete(t.Context(), a.Name, metav1.DeleteOptions{}))
	if _, err := io.ReadAll(open); err == nil {
		t.Error("the open stream ended as if it were complete")
	} else if !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the open stream ended with %v, want a reset", err)
	}
	a.awaitUnready(t, "cannot link", "there is no Node named "+a.Name)

	// From here on the agent has its old certificate, and no way to get another.
	filter(t, a.Host, fmt.Sprintf("tcp dport %d reject with tcp reset", lab.APIServerPort))
	addNodeObject(t, a.Name, true)
	a.awaitUnready(t, "belongs to an earlier Node")
	check(t, failsWith(a.ask(), "no agent linked"))

	check(t, a.Heal(t.Context()))
	eventually(t, "the tunnel", a.ask)
	if uid := storedPair(t, a.stateFile()).Leaf.Subject.SerialNumber; uid == old.Subject.SerialNumber {
		t.Errorf("the agent linked with a certificate for the old Node, %s", uid)
	}
}

func TestRevokingANodeRestartsNothing(t *testing.T) {
	begin(t)
	a := newLooseAgent(t, "stolen", true)
	a.start(t)
	eventually(t, "the tunnel", a.ask)
	open, bystander := a.hold(t), openEcho(t, lab.EdgeA)
	pods := []*corev1.Pod{awaitPod(t, server, lab.Cloud1, running), awaitPod(t, agent, lab.EdgeA, running)}

	began := time.Now()
	upgradeNoWait(t, "--set", "certificates.revokedNodes={Stolen}")
	helmTook := time.Since(began)
	if _, err := io.ReadAll(open); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the open stream ended with %v, want a reset", err)
	}
	t.Logf("helm took %s, and the stream had ended %s after its start", helmTook, time.Since(began))
	eventually(t, "the condition", func() error { return contains(connectedCondition(t, a.Name).Reason, "Revoked") })
	t.Logf("the condition followed after %s", time.Since(began))
	a.awaitUnready(t, "node stolen is revoked")
	kubelet := clientFor(t, a.kubeconfig)
	wantVerdict(t, draftCSR(t, kubelet, a.Name).file(t), "Denied:NodeRevoked")
	check(t, failsWith(kubelet.CoreV1().ConfigMaps(lab.Namespace).Delete(t.Context(), "culvert-revoked", metav1.DeleteOptions{}), "forbidden"))

	kubectl(t, "delete", "configmap", "culvert-revoked", "--namespace", lab.Namespace)
	awaitLog(t, server, lab.Cloud1, "cannot read the revoked nodes")
	wantVerdict(t, draftCSR(t, kubelet, a.Name).file(t), "Denied:NodeRevoked")

	upgradeNoWait(t)
	t.Logf("off the list, the node answered after %s", eventually(t, "the tunnel", a.ask))
	bystander.echo(t, "undisturbed")
	for _, pod := range pods {
		sameProcess(t, pod)
	}
}

func TestNodeTakesOverNothing(t *testing.T) {
	begin(t)
	const etcdPort, outsideName = 2379, "registry.example"
	host, cloud2, names, tunnel := cluster.ControlPlane(), cluster.Host(lab.Cloud2), nodeDNS(t), serviceIP(t, "culvert")
	own, outside := netip.MustParseAddr("192.168.9.10"), netip.MustParseAddr("198.18.0.200")
	serveUpstreamDNS(t, map[string]netip.Addr{outsideName: outside, "registry": outside})
	database := addHost(t, "database", lab.Cloud)
	serve(t, database, at(database.IPv4(), etcdPort), func(conn net.Conn) { io.WriteString(conn, "the database") })

	liar := newLooseAgent(t, "liar", true)
	liar.start(t)
	eventually(t, "the tunnel", liar.ask)
	nodes := clientFor(t, liar.kubeconfig).CoreV1().Nodes()
	// report has the Node's own credential write its status, and waits until the server has read it.
	report := func(t *testing.T, hostname string, addresses ...netip.Addr) {
		t.Helper()
		own = own.Next()
		claims := []corev1.NodeAddress{{Type: corev1.NodeHostName, Address: hostname}}
		for _, address := range append(addresses, own) {
			claims = append(claims, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: address.String()})
		}
		patch, err := json.Marshal(map[string]any{"status": map[string]any{
			"addresses": claims, "daemonEndpoints": corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: etcdPort}},
		}})
		check(t, err)
		_, err = nodes.Patch(t.Context(), liar.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
		check(t, err)
		eventually(t, "the server to read the status", func() error { return captured(t, lab.Cloud1, true, own) })
	}

	t.Run("a cloud node's address", func(t *testing.T) {
		report(t, liar.Name, host.IPv4(), cloud2.IPv4(), cloud2.IPv6())
		check(t, captured(t, lab.Cloud1, false, host.IPv4(), cloud2.IPv4(), cloud2.IPv6()))
		bypasses(t, lab.Cloud1, lab.Cloud2)
	})
	t.Run("a Service's address", func(t *testing.T) {
		report(t, liar.Name, tunnel)
		check(t, captured(t, lab.Cloud1, false, tunnel))
		check(t, askKubelet(t, host, tunnel, lab.EdgeB, lab.EdgeB))
	})
	t.Run("a pod's address", func(t *testing.T) {
		var addresses []netip.Addr
		for _, text := range strings.Fields(kubectl(t, "get", "pod", lab.PodOn(lab.Cloud1), "--output=jsonpath={.status.podIPs[*].ip}")) {
			addresses = append(addresses, netip.MustParseAddr(text))
		}
		report(t, liar.Name, addresses...)
		check(t, captured(t, lab.Cloud1, false, addresses[0], addresses[1]))
	})
	t.Run("etcd's address and port", func(t *testing.T) {
		report(t, liar.Name, database.IPv4())
		conn, err := host.DialContext(t.Context(), "tcp", at(database.IPv4(), etcdPort))
		check(t, err)
		defer conn.Close()
		check(t, contains(awaitCut(t, conn), "the database"))
	})
	t.Run("another node's name", func(t *testing.T) {
		report(t, lab.Cloud2)
		check(t, names.resolves(t, lab.Cloud2, cloud2.IPv4()))
		report(t, lab.EdgeB)
		check(t, askKubelet(t, host, tunnel, lab.EdgeB, lab.EdgeB))
	})
	t.Run("an outside host's name", func(t *testing.T) {
		for _, name := range []string{outsideName, "registry"} {
			report(t, name)
			eventually(t, "the outside name", func() error { return names.resolves(t, name, outside) })
		}
	})
	t.Run("as a cloud node", func(t *testing.T) {
		report(t, liar.Name, database.IPv4())
		relabel := func(key, value string) error {
			_, err := nodes.Patch(t.Context(), liar.Name, types.MergePatchType, fmt.Appendf(nil, `{"metadata": {"labels": {%q: %q}}}`, key, value), metav1.PatchOptions{})
			return err
		}
		check(t, failsWith(relabel(lab.ControlPlaneLabel, ""), "forbidden"))
		published := culvertInfo(t)["addresses"]
		check(t, relabel(lab.EdgeLabel, "false"))
		eventually(t, "the new route", func() error { return names.resolves(t, liar.Name, database.IPv4()) })

		_, err := fetch(plainDoorClient(), fmt.Sprintf("http://%s:%d", liar.Name, etcdPort))
		check(t, failsWith(err, "not listed"))
		_, err = get(liar.Host, "http://"+at(host.IPv4(), metricsPort)+"/metrics")
		check(t, failsWith(err))
		if now := culvertInfo(t)["addresses"]; now != published {
			t.Errorf("agents are told to dial %q", now)
		}
	})
}

func TestStoredStateThatIsNoUseIsReplaced(t *testing.T) {
	begin(t)
	foreign, err := os.ReadFile(stateFile(awaitPod(t, agent, lab.EdgeA, running), "agent.pem"))
	check(t, err)
	a := newLooseAgent(t, "forgetful", true)
	check(t, os.Mkdir(a.Path("state"), 0o700))
	for _, content := range [][]byte{nil, foreign[:len(foreign)/2], foreign} {
		check(t, errors.Join(os.WriteFile(a.stateFile(), content, 0o644), os.WriteFile(a.Path("state", "info.json"), content, 0o644)))
		logged := len(a.log())
		a.start(t)
		eventually(t, "the link", a.ready)
		check(t, contains(a.log()[logged:], "Replacing unusable stored state", "agent.pem", "info.json"))
		check(t, contains(storedPair(t, a.stateFile()).Leaf.Subject.CommonName, a.Name))
		if file, err := os.Stat(a.stateFile()); err != nil || file.Mode() != 0o600 {
			t.Errorf("the key's file is %v (error: %v)", file, err)
		}
		check(t, a.Stop(t.Context(), "agent"))
	}
}
