package links

import (
	"net/netip"
	"slices"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"culvert.dev/culvert/pkg/server/internal/cluster"
)

// maxEndpoints bounds the dialing that pods with our labels can cause.
const maxEndpoints = 64

// endpoint is a pod that may be a replica. Ready or not, it may hold agents.
type endpoint struct {
	pod     string
	node    string
	address netip.AddrPort
	// hosts holds the pod's address of each family.
	hosts []netip.Addr
}

func trimEndpoints(slice *discoveryv1.EndpointSlice) []endpoint {
	i := slices.IndexFunc(slice.Ports, func(p discoveryv1.EndpointPort) bool { return ptr.Deref(p.Name, "") == cluster.LinkPort })
	if i < 0 {
		return nil
	}
	port := uint16(ptr.Deref(slice.Ports[i].Port, 0))
	var endpoints []endpoint
	for _, listed := range slice.Endpoints {
		if len(listed.Addresses) == 0 {
			continue
		}
		address, err := netip.ParseAddr(listed.Addresses[0])
		if err != nil {
			continue
		}
		e := endpoint{node: ptr.Deref(listed.NodeName, address.String()), address: netip.AddrPortFrom(address, port)}
		if e.pod = e.address.String(); listed.TargetRef != nil {
			e.pod = listed.TargetRef.Name
		}
		endpoints = append(endpoints, e)
	}
	return endpoints
}

// otherEndpoints gives one address for each pod but this one: IPv4, if it has both.
//
// The families' slices change one after the other. A pod that for a moment has only IPv6 may
// lead to the same process as its predecessor's IPv4, and a second link there would end the first.
func otherEndpoints(bySlice map[string][]endpoint, isSelf func(netip.AddrPort) bool) map[netip.AddrPort]endpoint {
	var all []endpoint
	for _, endpoints := range bySlice {
		all = append(all, endpoints...)
	}
	slices.SortFunc(all, func(a, b endpoint) int { return a.address.Compare(b.address) })

	byPod, hasIPv4 := map[string]endpoint{}, map[string]bool{}
	for _, e := range all {
		first, seen := byPod[e.pod]
		hasIPv4[e.node] = hasIPv4[e.node] || e.address.Addr().Is4()
		if !seen {
			if len(byPod) == maxEndpoints || e.address.Addr().Is6() && hasIPv4[e.node] {
				continue
			}
			first = e
		}
		first.hosts = append(first.hosts, e.address.Addr())
		byPod[e.pod] = first
	}
	others := map[netip.AddrPort]endpoint{}
	for _, e := range byPod {
		if !isSelf(e.address) {
			others[e.address] = e
		}
	}
	return others
}
