//go:build e2e

package e2e

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"culvert.dev/culvert/test/lab"
)

func TestPodsAtTheEdge(t *testing.T) {
	begin(t)
	undo(t, func(ctx context.Context) error {
		return lab.Await(ctx, "the rules for pods to go", func(ctx context.Context) error {
			left, err := cluster.ControlPlane().Run(ctx, "sh", "-c", "nft list tables; ip -4 rule; ip -6 rule; ip route show table all")
			if err == nil && (strings.Contains(left, "culvert-pods") || strings.Contains(left, "247248") || strings.Contains(left, "247249")) {
				return fmt.Errorf("there is still\n%s", left)
			}
			return err
		})
	})
	upgradeNoWait(t, podValues...)
	addPodServices(t)
	awaitLinked(t)
	reachPodServices(t)

	t.Run("cloud pods are not caught", func(t *testing.T) {
		check(t, caughtPods(t, false, slices.Concat(podAddresses(t, lab.PodOn(lab.Cloud1)), podAddresses(t, lab.PodOn(lab.Cloud2)))...))
	})
	t.Run("check", testCheckOfEdgePods)
	t.Run("an ordinary pod is not served", testOrdinaryPod)
	t.Run("a stolen node", testStolenNodesPods)
	t.Run("a dead site", testWebhookAtDeadSite)
	t.Run("an upgrade", testPodsThroughAnUpgrade)
	t.Run("through another replica, with kube-proxy in nftables mode", func(t *testing.T) {
		modern := addNode(t, lab.NodeSpec{Name: thirdCloud, NFTablesProxy: true})
		addReplica(t, thirdCloud)
		client := modern.HTTPClient()
		client.Transport.(*http.Transport).TLSClientConfig = &tls.Config{InsecureSkipVerify: true}
		for _, s := range []podService{atEdge, atEdgeIPv6, onEdgeHost} {
			address := netip.MustParseAddr(kubectl(t, "get", "service", s.name, "--output=jsonpath={.spec.clusterIP}"))
			eventually(t, "Service "+s.name, func() error {
				page, err := fetch(client, "https://"+at(address, 443)+"/hellos")
				return errors.Join(err, contains(page, "hello from edge-"))
			})
		}
		if metric(t, server, thirdCloud, "culvert_server_connections_total", `door="pods"`, `outcome="Forwarded"`) < 3 {
			t.Error("the connections were not forwarded")
		}
	})
	t.Run("with aggregator routing", func(t *testing.T) {
		useAPIServer(t, lab.APIServer{Flags: []string{"--enable-aggregator-routing"}})
		reachPodServices(t)
	})
}

// caughtPods returns nil if each address is, or is not, in the rules for pods on cloud-1.
func caughtPods(t *testing.T, want bool, addresses ...netip.Addr) error {
	sets := shell(t, lab.Cloud1, "nft list set ip culvert-pods pods; nft list set ip6 culvert-pods pods")
	members := strings.Fields(strings.ReplaceAll(sets, ",", " "))
	for _, address := range addresses {
		if slices.Contains(members, address.String()) != want {
			return fmt.Errorf("%s: caught should be %v in\n%s", address, want, sets)
		}
	}
	return nil
}

func testPodsThroughAnUpgrade(t *testing.T) {
	target := at(podAddresses(t, lab.PodOn(lab.EdgeB))[0], 8080)
	held, err := cluster.ControlPlane().DialContext(t.Context(), "tcp", target)
	check(t, err)
	defer held.Close()
	_, err = io.WriteString(held, "GET / HTTP/1.0\r\n")
	check(t, err)

	stop := keepTrying(t, "a new connection to the pod", 100*time.Millisecond, func() error {
		page, err := get(cluster.ControlPlane(), "http://"+target)
		return errors.Join(err, contains(page, "hello"))
	})
	check(t, cluster.ApplyChart(t.Context(), slices.Concat(podValues, []string{"--set", "limits.streamsPerLink=900", "--wait"})...))
	awaitLog(t, server, lab.Cloud1, "Took over")
	awaitLog(t, agent, lab.EdgeB, "Took over")
	awaitLinked(t)
	stop()

	_, err = io.WriteString(held, "\r\n")
	check(t, err)
	page, err := io.ReadAll(held)
	check(t, errors.Join(err, contains(string(page), "hello")))
}

func testOrdinaryPod(t *testing.T) {
	pod, host := podAddresses(t, lab.PodOn(lab.EdgeB))[0], cluster.ControlPlane().IPv4()
	target := at(pod, 8080)
	send := func(to netip.Addr, port uint16, request string) string {
		return fmt.Sprintf(`printf '%s HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n' | nc -w 1 %s %d`, request, target, to, port)
	}
	for script, wanted := range map[string]string{
		send(pod, 8080, "GET /"):                "nc: ",
		send(host, httpPort, "GET /"):           "no node has address",
		send(host, 10293, "CONNECT "+target):    "ClusterRole culvert-pods",
		send(host, 10294, "GET /") + "; echo .": ".",
	} {
		out := kubectl(t, "exec", lab.PodOn(lab.Cloud1), "--", "sh", "-c", "exec 2>&1; "+script+"; true")
		if check(t, contains(out, wanted)); strings.Contains(out, "hello") {
			t.Errorf("%s reached the pod", script)
		}
	}
}

func testStolenNodesPods(t *testing.T) {
	const thief, thiefAddress = "thief", "192.168.9.10"
	addNodeObject(t, thief, true, thiefAddress)
	pods := clientFor(t, kubeletKubeconfig(t, thief)).CoreV1().Pods(metav1.NamespaceDefault)
	add := func(pod *corev1.Pod, create func(context.Context, *corev1.Pod, metav1.CreateOptions) (*corev1.Pod, error)) {
		_, err := create(t.Context(), pod, metav1.CreateOptions{})
		check(t, err)
		undoWith(t, cluster.Kubectl, "delete", "pod", pod.Name, "--force")
	}
	add(lab.BusyboxPod("liar", thief), cluster.Client.CoreV1().Pods(metav1.NamespaceDefault).Create)
	// claim has the node's own credential give its pod an address, and waits until the server has read that.
	sign := netip.MustParseAddr("fd00:244:99::1")
	claim := func(pod string, address netip.Addr) {
		t.Helper()
		sign = sign.Next()
		_, err := pods.Patch(t.Context(), pod, types.MergePatchType,
			fmt.Appendf(nil, `{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "podIP": %q, "podIPs": [{"ip": %[1]q}, {"ip": %q}]}}`, address, sign), metav1.PatchOptions{}, "status")
		check(t, err)
		eventually(t, "the server to read the status", func() error { return caughtPods(t, true, sign) })
	}

	service, err := cluster.Client.CoreV1().Services(metav1.NamespaceDefault).Get(t.Context(), inCloud.name, metav1.GetOptions{})
	check(t, err)
	for _, address := range []netip.Addr{
		podAddresses(t, lab.PodOn(lab.Cloud2))[0], netip.MustParseAddr(service.Spec.ClusterIP), cluster.Host(lab.Cloud2).IPv4(),
		netip.MustParseAddr("10.244.10.1"), // the server's own pod bridge
	} {
		claim("liar", address)
		check(t, caughtPods(t, false, address))
	}

	claim("liar", podAddresses(t, lab.PodOn(lab.EdgeB))[0])
	check(t, contains(podProxy(t.Context(), lab.PodOn(lab.EdgeB)), "pod default/liar on node thief and pod default/on-edge-b on node edge-b claim address"))
	awaitEvent(t, thief, "CulvertAmbiguousAddress")
	claim("liar", netip.MustParseAddr("10.244.99.1"))
	check(t, greeting(lab.EdgeB, podProxy(t.Context(), lab.PodOn(lab.EdgeB)), nil))

	node, err := cluster.Client.CoreV1().Nodes().Get(t.Context(), thief, metav1.GetOptions{})
	check(t, err)
	static := lab.BusyboxPod("static", thief)
	static.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "x"}
	static.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: thief, UID: node.UID, Controller: new(true)}}
	static.Labels = map[string]string{"app": "stolen"}
	add(static, pods.Create)
	claim("static", netip.MustParseAddr("10.244.99.2"))
	check(t, contains(podProxy(t.Context(), "static"), "static pods are not reached"))

	// It joins a Service, with its node's own address and a port that is listed.
	create(t, metav1.NamespaceDefault, "service clusterip", "stolen", fmt.Sprintf("--tcp=80:%d", kubeletPort))
	claim("static", netip.MustParseAddr(thiefAddress))
	eventually(t, "the Service to be refused", func() error {
		_, err := get(cluster.ControlPlane(), "http://"+kubectl(t, "get", "service", "stolen", "--output=jsonpath={.spec.clusterIP}"))
		return failsWith(err, "other than a static one")
	})
	check(t, contains(raw(t.Context(), "/api/v1/namespaces/default/services/stolen:80/proxy/"), "by pod default/static, which is a static pod"))
}

func testWebhookAtDeadSite(t *testing.T) {
	var calls sync.WaitGroup
	for _, s := range []podService{atEdgeIPv6, onEdgeHost} {
		node := s.nodes[0]
		check(t, contains(s.callWebhook(t.Context(), "keep"), "hello from "+node))
		filter(t, cluster.Site(node).Host, "drop")
		calls.Go(func() {
			// The first call goes out on the connection that the apiserver kept, and shows the server that the link is dead.
			soon, cancel := context.WithTimeout(t.Context(), 25*time.Second) // The webhook's own timeout is longer.
			defer cancel()
			kept := s.callWebhook(soon, "keep")
			if err := errors.Join(soon.Err(), contains(kept, "failed calling webhook"), contains(s.callWebhook(soon, "any"), "node "+node+" has no agent linked")); err != nil {
				fail(t, err)
			}
		})
	}
	calls.Wait()
	check(t, errors.Join(cluster.Site(lab.EdgeA).Heal(t.Context()), cluster.Site(lab.EdgeC).Heal(t.Context())))
	awaitLinked(t)
}
