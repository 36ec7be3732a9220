//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/test/lab"
)

func TestByName(t *testing.T) {
	begin(t)
	// Debian's installer writes this line. The apiserver's pod gets a copy of the file.
	hostsFile := cluster.ControlPlane().Path("hosts")
	restoreAPIServer(t)
	undo(t, func(context.Context) error { return os.WriteFile(hostsFile, []byte(lab.DefaultHostsFile), 0o644) })
	check(t, os.WriteFile(hostsFile, []byte(lab.DefaultHostsFile+"127.0.1.1 cloud-1\n"), 0o644))
	addClusterDNS(t)
	byName(t)
	tunnel := serviceIP(t, "culvert")

	testVerbs(t, lab.EdgeA)

	t.Run("nodes that share an address each answer as themselves", func(t *testing.T) {
		before := connections(t, `door="address"`)
		reach(t, lab.EdgeB, lab.EdgeC, lab.EdgeB, lab.EdgeC)
		if connections(t, `door="address"`) != before {
			t.Error("the apiserver dialled by address")
		}
	})

	t.Run("cloud nodes bypass the tunnel", func(t *testing.T) { bypasses(t, lab.Cloud1, lab.Cloud2) })

	t.Run("caller and kubelet see each other's certificates", func(t *testing.T) { testPassThrough(t, tunnel, lab.EdgeA) })

	t.Run("a scraper resolves every node and other names", func(t *testing.T) {
		outside := netip.MustParseAddr("198.18.0.200")
		serveUpstreamDNS(t, map[string]netip.Addr{"registry.example": outside})
		scraper := nodeDNS(t)
		scraper.from = cluster.Host(lab.Cloud2)
		eventually(t, "an outside name", func() error { return scraper.resolves(t, "registry.example", outside) })
		check(t, scraper.resolves(t, "unknown.example"))
		for _, node := range cluster.Nodes() {
			want := node.IPv4()
			if node.Edge() {
				want = tunnel
			}
			for _, scraper.network = range []string{"udp", "tcp"} {
				check(t, scraper.resolves(t, node.Name, want))
			}
			check(t, askKubelet(t, scraper.from, want, node.Name, node.Name))
		}
	})

	t.Run("a node's name does not hide a Service", func(t *testing.T) {
		services := cluster.Client.CoreV1().Services(metav1.NamespaceDefault)
		service, err := services.Create(t.Context(), &corev1.Service{
			ObjectMeta: metav1.ObjectMeta{Name: lab.EdgeA}, Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}},
		}, metav1.CreateOptions{})
		check(t, err)
		undo(t, func(ctx context.Context) error { return services.Delete(ctx, service.Name, metav1.DeleteOptions{}) })
		const name = "edge-a.default.svc.cluster.local"
		address := netip.MustParseAddr(service.Spec.ClusterIP)
		serveUpstreamDNS(t, map[string]netip.Addr{name: address})
		eventually(t, "the Service's name", func() error { return nodeDNS(t).resolves(t, name, address) })
	})

	t.Run("a silent upstream does not slow exec", func(t *testing.T) {
		filter(t, cluster.Router(), "th dport 53 drop")
		for _, node := range []string{lab.EdgeB, lab.Cloud2} {
			began := time.Now()
			check(t, tryExec(t, node))
			inTime(t, time.Second, "exec on "+node, time.Since(began))
		}
	})

	t.Run("a node that has never linked resolves and is refused at once", func(t *testing.T) {
		addNodeObject(t, "edge-new", true, "192.168.9.10")
		eventually(t, "its name", func() error { return nodeDNS(t).resolves(t, "edge-new", tunnel) })
		refusedAtOnce(t, "edge-new", func() error { return askKubelet(t, cluster.ControlPlane(), tunnel, "edge-new", "edge-new") })
	})

	t.Run("kubectl names the node whose agent is gone", func(t *testing.T) {
		filter(t, cluster.Site(lab.EdgeC).Host, fmt.Sprintf("tcp dport %d tcp flags syn reject", linkPort))
		replacePod(t, agent, lab.EdgeC)
		refusedAtOnce(t, lab.EdgeC, func() error { return tryExec(t, lab.EdgeC) })
		refusedAtOnce(t, lab.EdgeC, func() error { return tryLogs(t, lab.EdgeC) })
		reach(t, lab.EdgeB)
	})
}

// addClusterDNS makes Service kube-dns lead to the router, where serveUpstreamDNS listens.
func addClusterDNS(t *testing.T) {
	t.Helper()
	const name = "kube-dns"
	services, endpoints := cluster.Client.CoreV1().Services(metav1.NamespaceSystem), cluster.Client.DiscoveryV1().EndpointSlices(metav1.NamespaceSystem)
	service, err := services.Create(t.Context(), &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.ServiceSpec{Ports: []corev1.ServicePort{{Name: "dns", Protocol: corev1.ProtocolUDP, Port: 53}}},
	}, metav1.CreateOptions{})
	check(t, err)
	undo(t, func(ctx context.Context) error {
		return errors.Join(endpoints.Delete(ctx, name, metav1.DeleteOptions{}), services.Delete(ctx, name, metav1.DeleteOptions{}))
	})
	port := service.Spec.Ports[0]
	_, err = endpoints.Create(t.Context(), &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{cluster.Router().IPv4().String()}}},
		Ports:       []discoveryv1.EndpointPort{{Name: &port.Name, Protocol: &port.Protocol, Port: &port.Port}},
	}, metav1.CreateOptions{})
	check(t, err)
}

// The apiserver's host is no node, so no Service address works there. A load
// balancer of the site's own leads to the server's DNS and by-name ports.
func TestAPIServerOutsideTheCluster(t *testing.T) {
	begin(t)
	balancer, outside := addHost(t, "balancer", lab.Cloud), addHost(t, "outside", lab.Cloud)
	check(t, balancer.NFT(t.Context(), fmt.Sprintf(`table ip balancer {
		chain in { type nat hook prerouting priority dstnat; tcp dport %d dnat to %s; udp dport 53 dnat to %s; }
		chain out { type nat hook postrouting priority srcnat; masquerade; }
	}`, kubeletPort, at(cluster.ControlPlane().IPv4(), namePort), at(cluster.ControlPlane().IPv4(), dnsPort))))

	const etcd = "127.0.0.1:2379"
	serve(t, outside, etcd, func(near net.Conn) {
		far, err := cluster.ControlPlane().DialContext(t.Context(), "tcp", etcd)
		if err != nil {
			return
		}
		go func() {
			io.Copy(far, near)
			far.Close()
		}()
		io.Copy(near, far)
	})
	resolvConf := outside.Path("resolv.conf")
	check(t, os.WriteFile(resolvConf, fmt.Appendf(nil, "nameserver %s\n", balancer.IPv4()), 0o644))
	check(t, outside.Start("kube-apiserver", "unshare", append(
		[]string{"--mount", "sh", "-c", `mount --bind "$0" /etc/resolv.conf && exec kube-apiserver "$@"`, resolvConf},
		cluster.APIServerFlags(lab.APIServer{DNS: searchingDNS(balancer.IPv4()), Flags: []string{"--endpoint-reconciler-type=none"}})...)...))
	upgrade(t, "--set", fmt.Sprintf("dns.answer={%s}", balancer.IPv4()))

	through := func(args ...string) (string, error) {
		return tryKubectl(t, append([]string{"--server=https://" + at(outside.IPv4(), lab.APIServerPort), "--tls-server-name=kubernetes"}, args...)...)
	}
	eventually(t, "the second apiserver", func() error {
		_, err := through("get", "--raw", "/readyz")
		return err
	})
	check(t, resolver{outside, "udp", at(balancer.IPv4(), 53)}.resolves(t, lab.EdgeB, balancer.IPv4()))
	for _, node := range []string{lab.EdgeB, lab.EdgeC, lab.Cloud2} {
		out, err := through("exec", lab.PodOn(node), "--", "cat", "/www/index.html")
		check(t, greeting(node, out, err))
		out, err = through("logs", lab.PodOn(node))
		check(t, greeting(node, out, err))
	}
}
