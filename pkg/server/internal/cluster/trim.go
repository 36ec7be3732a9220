package cluster

import (
	"cmp"
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/pkg/internal/route"
)

// A kubelet cannot give itself this label, so it can be trusted.
const controlPlaneLabel = "node-role.kubernetes.io/control-plane"

type node struct {
	route.Node
	controlPlane bool
}

func trimNode(n *corev1.Node, edge EdgeSelector) node {
	trimmed := node{Node: route.Node{Name: n.Name, UID: string(n.UID), Edge: edge.matches(n.Labels)}}
	_, trimmed.controlPlane = n.Labels[controlPlaneLabel]
	var internal, external []string
	for _, address := range n.Status.Addresses {
		switch address.Type {
		case corev1.NodeInternalIP:
			internal = append(internal, address.Address)
		case corev1.NodeExternalIP:
			external = append(external, address.Address)
		case corev1.NodeHostName:
			trimmed.Hostname = cmp.Or(trimmed.Hostname, address.Address)
		default:
		}
	}
	trimmed.Addresses = parseAddresses(append(internal, external...))
	return trimmed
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
