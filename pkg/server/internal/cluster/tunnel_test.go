package cluster

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/ports"
	"culvert.dev/culvert/pkg/internal/route"
)

func prefixes(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

func edge(name string, created int64) node {
	return node{Node: route.Node{Name: name, Edge: true, Created: created}}
}

func nothingInUse(netip.Addr) bool { return false }

func TestWhatEachHostIsTold(t *testing.T) {
	nodes := map[string]node{
		"shop": edge("shop", 1),
		"cp":   {Node: route.Node{Name: "cp", Addresses: parseAddresses([]string{"10.0.0.1"})}},
	}
	services := map[string]Service{"ns/culvert": {ClusterIPs: parseAddresses([]string{"10.96.0.7", "fd00:96::7"})}}
	view := newView(Options{Namespace: "ns"}, nodes, services, ports.Set{}, &tunnelAddresses{ranges: prefixes(DefaultNodeRange4, DefaultNodeRange6)})

	// Bytes 1 to 3 and 8 to 15 of the SHA-256 of "shop/0".
	const tunnel = "247.27.130.120 fdc7:f7::68f8:c382:986e:467b"
	for _, c := range [][2]string{
		{fmt.Sprint(HostView{view}.Lookup("shop")), "[" + tunnel + " 10.96.0.7] true"},
		{fmt.Sprint(HostView{view}.Lookup("cp")), "[10.0.0.1] true"},
		{fmt.Sprint(HostView{view}.Lookup("other")), "[] false"},
		{fmt.Sprint(view.Lookup("shop")), "[10.96.0.7 fd00:96::7] true"},
		{fmt.Sprint(maps.Collect(view.Records())["shop"]), "[10.96.0.7 fd00:96::7]"},
		{fmt.Sprint(view.Table.Captured()), "[" + tunnel + "]"},
		{view.NodeRangeProblem, ""},
	} {
		if c[0] != c[1] {
			t.Errorf("got %s, want %s", c[0], c[1])
		}
	}
}

// A small range makes collisions common.
func TestAnAddressRestsBetweenNodes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	ranges := prefixes("247.1.2.0/24")
	tunnel, nodes, now := &tunnelAddresses{ranges: ranges}, map[string]node{}, time.Unix(1e9, 0)
	lastAnswered := map[netip.Addr]lease{}
	var previous assignment
	for round := range 1500 {
		now = now.Add(time.Duration(random.IntN(120)) * time.Second)
		for name, addresses := range previous.current {
			lastAnswered[addresses[0]] = lease{name, now}
		}
		name := fmt.Sprint("n", random.IntN(160))
		if _, exists := nodes[name]; exists {
			delete(nodes, name)
		} else {
			nodes[name] = edge(name, int64(round))
		}
		got := tunnel.assign(nodes, nothingInUse, now)
		owners := map[netip.Addr]string{}
		for name, addresses := range got.all {
			for _, address := range addresses {
				if last, used := lastAnswered[address]; used && last.node != name && now.Sub(last.ended) < holdTime {
					t.Fatalf("%s went from %s to %s in %s", address, last.node, name, now.Sub(last.ended))
				}
				if owners[address] != "" || !ranges[0].Contains(address) {
					t.Fatalf("%s has %s, which is out of range or also %s's", name, address, owners[address])
				}
				owners[address] = name
			}
		}
		fresh := (&tunnelAddresses{ranges: ranges}).assign(nodes, nothingInUse, now)
		for name := range nodes {
			if owner := owners[fresh.current[name][0]]; owner != "" && owner != name {
				t.Fatalf("what a new replica answers for %s leads to %s", name, owner)
			}
			if len(got.current[name]) != 1 || owners[got.current[name][0]] != name {
				t.Fatalf("%s resolves to %v, which does not lead to it", name, got.current[name])
			}
		}
		previous = got
	}

	for round := 0; round < 100 && !previous.revisit.IsZero(); round++ {
		previous = tunnel.assign(nodes, nothingInUse, previous.revisit)
	}
	restarted := (&tunnelAddresses{ranges: ranges}).assign(nodes, nothingInUse, now)
	if !reflect.DeepEqual(previous.current, restarted.current) {
		t.Error("a replica that has just started disagrees with one that saw every change")
	}
}

func TestTheOlderNodeKeepsAContestedAddress(t *testing.T) {
	r := netip.MustParsePrefix("247.1.2.0/24")
	contested, rival := derive("old", r, 0), ""
	for i := 0; derive(rival, r, 0) != contested; i++ {
		rival = fmt.Sprint("a", i)
	}
	tunnel, now := &tunnelAddresses{ranges: []netip.Prefix{r}}, time.Unix(1e9, 0)
	nodes := map[string]node{"old": edge("old", 1), rival: edge(rival, 2)}
	first := tunnel.assign(nodes, nothingInUse, now)
	if first.current["old"][0] != contested {
		t.Fatalf("got %v, want old at %s", first.current, contested)
	}

	delete(nodes, "old")
	later := tunnel.assign(nodes, nothingInUse, tunnel.assign(nodes, nothingInUse, now).revisit)
	if later.current[rival][0] != contested || !slices.Contains(later.all[rival], first.current[rival][0]) {
		t.Errorf("got %+v, want %s to move to %s and still be reached at %s", later, rival, contested, first.current[rival][0])
	}
}

func TestARangeThatDoesNotSuitIsReported(t *testing.T) {
	r := netip.MustParsePrefix("247.1.2.0/24")
	taken := derive("shop", r, 0)
	crowd := map[string]node{}
	for i := range 300 {
		crowd[fmt.Sprint("n", i)] = edge(fmt.Sprint("n", i), 0)
	}
	for want, c := range map[string]struct {
		nodes    map[string]node
		services map[string]Service
	}{
		"node cp (" + taken.String():        {nodes: map[string]node{"cp": {Node: route.Node{Name: "cp", Addresses: []netip.Addr{taken}}}}},
		"Service a/b (" + taken.String():    {map[string]node{}, map[string]Service{"a/b": {ClusterIPs: []netip.Addr{taken}}}},
		"the pods of node cp (240.0.0.0/4)": {nodes: map[string]node{"cp": {podRanges: prefixes("240.0.0.0/4")}}},
		"has no room for node":              {nodes: crowd},
	} {
		c.nodes["shop"] = edge("shop", -1)
		view := newView(Options{}, c.nodes, c.services, ports.Set{}, &tunnelAddresses{ranges: []netip.Prefix{r}})
		if !strings.Contains(view.NodeRangeProblem, want) || !strings.Contains(view.NodeRangeProblem, "dns.nodeRange") {
			t.Errorf("got %q, want %q", view.NodeRangeProblem, want)
		}
		if strings.Contains(want, taken.String()) && slices.Contains(view.Table.Captured(), taken) {
			t.Errorf("%s: its address is captured", want)
		}
	}
}

func TestNodeRanges(t *testing.T) {
	for given, want := range map[string]string{
		"":                        "[247.0.0.0/8 fdc7:f7::/64]",
		"198.19.0.0/16":           "[198.19.0.0/16 fdc7:f7::/64]",
		"fd12::/96 248.0.0.0/8":   "[248.0.0.0/8 fd12::/96]",
		"247.0.0.0/8 248.0.0.0/8": "keep one",
		"247.0.0.1/32":            "247.0.0.1/32 has fewer than 256",
		"127.1.0.0/16":            "127.1.0.0/16 overlaps 127.0.0.0/8",
		"0.0.0.0/0":               "0.0.0.0/0 overlaps",
		"::ffff:247.0.0.0/104":    "overlaps ::/8",
	} {
		if got := fmt.Sprint(NodeRanges(prefixes(strings.Fields(given)...))); !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %s", given, got, want)
		}
	}
}

func TestClusterDNSUnderItsOtherNames(t *testing.T) {
	for _, name := range []string{"kube-system/coredns", "kube-system/rke2-coredns-rke2-coredns", "openshift-dns/dns-default"} {
		view := &View{services: map[string]Service{
			name:              {ClusterIPs: parseAddresses([]string{"10.96.0.10"})},
			"default/coredns": {ClusterIPs: parseAddresses([]string{"10.96.0.66"})},
		}}
		if got := fmt.Sprint(view.ClusterDNS()); got != "[10.96.0.10:53]" {
			t.Errorf("%s: got %s", name, got)
		}
	}
}
