package cluster

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"
)

const podRoutesPeriod = 5 * time.Second

// foreign holds the ranges whose addresses are no edge node's, each with the words for whose they are.
type foreign struct {
	owners  map[netip.Prefix]string
	lengths []int // of those ranges, so that a lookup does not grow with the fleet
}

// foreignRanges passes over a Node's pod range that is larger than the usual one
// and the control plane's. A kubelet can choose its own, and so could take a whole fleet out of the rules.
func foreignRanges(nodes map[string]node, excluded, podRoutes []netip.Prefix) foreign {
	shortest := map[int]int{32: 24, 128: 64} // by the length of the family's addresses
	for _, n := range nodes {
		for _, r := range n.podRanges {
			if n.controlPlane {
				shortest[r.Addr().BitLen()] = min(shortest[r.Addr().BitLen()], r.Bits())
			}
		}
	}
	owners := map[netip.Prefix]string{}
	for _, r := range podRoutes {
		owners[r.Masked()] = "which the server's host routes to pods"
	}
	for name, n := range nodes {
		for _, r := range n.podRanges {
			if r.Bits() >= shortest[r.Addr().BitLen()] {
				owners[r.Masked()] = "the pod range of node " + name
			}
		}
	}
	for _, r := range excluded {
		owners[r.Masked()] = "which the chart's intercept.exclude lists"
	}
	lengths := map[int]bool{}
	for r := range owners {
		lengths[r.Bits()] = true
	}
	return foreign{owners, slices.Sorted(maps.Keys(lengths))}
}

// owner completes "the address is", or is empty.
func (f foreign) owner(address netip.Addr) string {
	for _, length := range f.lengths {
		if r, _ := address.Prefix(length); f.owners[r] != "" {
			return fmt.Sprintf("in %s, %s", r, f.owners[r])
		}
	}
	return ""
}

// readPodRoutes keeps the last ranges if it fails.
func (w *Watcher) readPodRoutes(ctx context.Context) {
	ranges, err := w.options.PodRoutes()
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Cannot read the host's routes to pods", "cause", err)
	} else if !slices.Equal(ranges, w.podRoutes.Get()) {
		w.podRoutes.Set(ranges)
		w.bell.Ring()
	}
}
