package cluster

import (
	"cmp"
	"net/netip"
	"reflect"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/internal/nodes"
	"culvert.dev/culvert/pkg/internal/route"
)

type node struct {
	route.Node
	controlPlane bool
	podRanges    []netip.Prefix
	connected    Condition
}

// Condition is what is kept of a Node's CulvertConnected. It is zero if there is none.
type Condition struct {
	Status corev1.ConditionStatus
	Reason string
}

func trimNode(n *corev1.Node, edge nodes.EdgeSelector) node {
	connected := nodes.Condition(n, nodes.Connected)
	_, controlPlane := n.Labels[nodes.ControlPlaneLabel]
	trimmed := node{
		Node: nodes.Describe(n, edge), controlPlane: controlPlane,
		connected: Condition{connected.Status, connected.Reason},
	}
	for _, text := range n.Spec.PodCIDRs {
		if podRange, err := netip.ParsePrefix(text); err == nil {
			trimmed.podRanges = append(trimmed.podRanges, podRange)
		}
	}
	return trimmed
}

// sameView is true of a change that no view would show.
func sameView(old, current node) bool {
	old.connected = current.connected
	return reflect.DeepEqual(old, current)
}

// Service is what is kept of a Service.
type Service struct {
	ClusterIPs []netip.Addr

	// The rest is kept only of Services in Culvert's namespace.
	Type    corev1.ServiceType
	Ports   []corev1.ServicePort
	Ingress []string // a load balancer's addresses or names
}

func trimService(s *corev1.Service, ownNamespace string) Service {
	trimmed := Service{ClusterIPs: parseAddresses(s.Spec.ClusterIPs)}
	if s.Namespace != ownNamespace {
		return trimmed
	}
	trimmed.Type, trimmed.Ports = s.Spec.Type, s.Spec.Ports
	for _, ingress := range s.Status.LoadBalancer.Ingress {
		if host := cmp.Or(ingress.IP, ingress.Hostname); host != "" {
			trimmed.Ingress = append(trimmed.Ingress, host)
		}
	}
	return trimmed
}

func parseAddresses(texts []string) []netip.Addr {
	var addresses []netip.Addr
	for _, text := range texts {
		if address, err := netip.ParseAddr(text); err == nil {
			addresses = append(addresses, address)
		}
	}
	return addresses
}
