package links

import (
	"net/netip"
	"testing"
)

func TestAHostIsDialledOnceWhileItsPodIsReplaced(t *testing.T) {
	v4, v6, other := netip.MustParseAddrPort("10.0.0.1:1"), netip.MustParseAddrPort("[fd00::1]:1"), netip.MustParseAddrPort("[fd00::2]:1")
	others := otherEndpoints(map[string][]endpoint{
		"IPv4": {{pod: "old", node: "a", address: v4}},
		"IPv6": {{pod: "old", node: "a", address: v6}, {pod: "new", node: "a", address: v6}, {pod: "only", node: "b", address: other}},
	}, func(netip.AddrPort) bool { return false })
	if len(others) != 2 || len(others[v4].hosts) != 2 || others[other].node != "b" {
		t.Errorf("got %v", others)
	}
}
