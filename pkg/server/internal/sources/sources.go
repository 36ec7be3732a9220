// Package sources decides by their addresses whose connections the server
// takes, and how many.
//
// An address is no credential: a NodePort or a NAT makes outsiders look local,
// and masquerading makes a pod look like its host. Only this process's own
// addresses cannot be borrowed so, as no packet to them is masqueraded here.
package sources

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/daemon"
	"culvert.dev/culvert/pkg/internal/latest"
)

// ParseRange reads a CIDR range or a single address.
func ParseRange(text string) (netip.Prefix, error) {
	if address, err := netip.ParseAddr(text); err == nil {
		address = address.Unmap()
		return netip.PrefixFrom(address, address.BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%q is not an address or a range such as 10.0.0.0/8", text)
	}
	return prefix.Masked(), nil
}

// Private reports whether an address is in the ranges that are allowed by
// default: those of RFC 1918, 4193 and 6598, all of which clusters use for pods.
func Private(address netip.Addr) bool {
	return address.IsPrivate() || netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64, 0, 0}), 10).Contains(address)
}

// Hosts knows the machines that are always allowed: this one and the other replicas'.
type Hosts struct {
	configured []netip.Addr
	isReplica  func(netip.Addr) bool
	interfaces latest.Value[[]netip.Addr]
}

// NewHosts returns hosts that include the configured addresses, and those of
// this machine's interfaces.
func NewHosts(ctx context.Context, configured []netip.Addr, isReplica func(netip.Addr) bool) *Hosts {
	h := &Hosts{configured: configured, isReplica: isReplica}
	h.refresh(ctx)
	return h
}

// Run follows this machine's addresses until ctx ends.
func (h *Hosts) Run(ctx context.Context) { wait.UntilWithContext(ctx, h.refresh, time.Second) }

func (h *Hosts) refresh(ctx context.Context) {
	addresses, err := daemon.InterfaceAddresses()
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Keeping the last known addresses", "cause", err)
		return
	}
	h.interfaces.Set(addresses)
}

// Local reports whether an address is on one of this process's interfaces.
func (h *Hosts) Local(address netip.Addr) bool {
	return address.IsLoopback() || slices.Contains(h.interfaces.Get(), address)
}

// Own reports whether a connection comes from this machine.
func (h *Hosts) Own(source netip.Addr) bool {
	return h.Local(source) || slices.Contains(h.configured, source)
}

// Within reports whether any of the ranges holds an address.
func Within(ranges []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return r.Contains(address) })
}

// Fence returns the test for one port. With no ranges it allows private ones.
func (h *Hosts) Fence(ranges []netip.Prefix) func(netip.Addr) bool {
	return func(source netip.Addr) bool {
		source = source.Unmap().WithZone("")
		return (len(ranges) == 0 && Private(source)) || Within(ranges, source) || h.Own(source) || h.isReplica(source)
	}
}
