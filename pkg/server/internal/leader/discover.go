package leader

import (
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/server/internal/cluster"
)

// Discovery works out where agents can reach the servers.
type Discovery struct {
	// Configured, if not empty, is the answer.
	Configured []string
	NodeName   string
	LinkPort   uint16
	// IsLocal tells this process's own addresses.
	IsLocal func(netip.Addr) bool
	// OtherReplicas names the nodes that the other replicas run on.
	OtherReplicas func() []string
}

// Find returns addresses in a stable order, or none while a load balancer is pending.
// joinAddress is the apiserver's URL for nodes, or empty.
func (d Discovery) Find(view *cluster.View, joinAddress string) []string {
	if len(d.Configured) > 0 {
		return d.Configured
	}
	service := view.Service(cluster.LinkService)
	var port corev1.ServicePort
	if i := slices.IndexFunc(service.Ports, func(p corev1.ServicePort) bool { return p.Name == cluster.LinkPort }); i >= 0 {
		port = service.Ports[i]
	}
	switch {
	case service.Type == corev1.ServiceTypeLoadBalancer:
		return withPort(service.Ingress, port.Port)
	case service.Type == corev1.ServiceTypeNodePort:
		return withPort(d.hosts(view, joinAddress), port.NodePort)
	case d.onHostNetwork(view):
		return withPort(d.hosts(view, joinAddress), int32(d.LinkPort))
	}
	return withPort(texts(service.ClusterIPs), port.Port)
}

func (d Discovery) onHostNetwork(view *cluster.View) bool {
	node := view.Table.Node(d.NodeName)
	return node != nil && slices.ContainsFunc(node.Addresses, d.IsLocal)
}

// hosts prefers the control-plane nodes to the replicas of the moment, which
// change in every restart: each change makes the whole fleet read it.
func (d Discovery) hosts(view *cluster.View, joinAddress string) []string {
	names := view.ControlPlane
	if !slices.Contains(names, d.NodeName) {
		names = append(d.OtherReplicas(), d.NodeName)
		slices.Sort(names)
		names = slices.Compact(names)
	}
	var hosts []string
	for _, name := range names {
		if node := view.Table.Node(name); node != nil {
			hosts = append(hosts, texts(node.Addresses)...)
		}
	}
	// A site often reaches only this one, translated to a host's private address.
	if host := publicHost(joinAddress); host != "" && !slices.Contains(hosts, host) {
		hosts = append(hosts, host)
	}
	return hosts
}

// publicHost returns a URL's host, unless that is a load balancer on each node.
func publicHost(address string) string {
	parsed, err := url.Parse(address)
	if err != nil {
		return ""
	}
	host := strings.ToLower(parsed.Hostname())
	if ip, err := netip.ParseAddr(host); host == "localhost" || err == nil && !ip.IsGlobalUnicast() {
		return ""
	}
	return host
}

func texts(addresses []netip.Addr) []string {
	var all []string
	for _, address := range addresses {
		all = append(all, address.String())
	}
	return all
}

func withPort(hosts []string, port int32) []string {
	var addresses []string
	for _, host := range hosts {
		addresses = append(addresses, net.JoinHostPort(host, strconv.Itoa(int(port))))
	}
	return addresses
}
