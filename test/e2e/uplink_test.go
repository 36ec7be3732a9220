//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"culvert.dev/culvert/test/lab"
)

// Helpers that harm or watch one site's way to the server.

// sideBySide runs subtests at once, however few processors there are: they mostly wait.
func sideBySide(t *testing.T, subtests map[string]func(*testing.T)) {
	var all sync.WaitGroup
	for name, subtest := range subtests {
		all.Go(func() { t.Run(name, subtest) })
	}
	all.Wait()
}

// slowLine slows a site until the test ends, or calls restore.
func slowLine(t *testing.T, node string, line lab.Line) (restore func() error) {
	t.Helper()
	restore, err := cluster.Site(node).Slow(t.Context(), line)
	check(t, err)
	undo(t, func(context.Context) error { return restore() })
	return restore
}

// dropLinkPackets silently drops all that passes between a node's agent and the
// server, and returns when that began. The kubelet is spared, so the node stays ready.
func dropLinkPackets(t *testing.T, node string) time.Time {
	t.Helper()
	filterAgent(t, node, "meta l4proto tcp drop")
	return time.Now()
}

// filterAgent applies a rule to a site's packets, but for the kubelet's and kube-proxy's.
func filterAgent(t *testing.T, node, rule string) {
	t.Helper()
	filter(t, cluster.Site(node).Host, lab.OwnTraffic+" accept", rule)
}

// blockAgent replaces a node's agent with one that can dial nothing. The old one says goodbye.
func blockAgent(t *testing.T, node string) {
	t.Helper()
	filterAgent(t, node, "tcp flags syn reject")
	replacePod(t, agent, node)
}

// healAt ends an outage when it has lasted its time.
func healAt(t *testing.T, node string, end time.Time) {
	t.Helper()
	time.Sleep(time.Until(end))
	check(t, cluster.Site(node).Heal(t.Context()))
}

// A dialled socket is one end of an established TCP connection.
type dialledSocket struct {
	port    uint16
	queued  int // written and not acknowledged
	peer    netip.Addr
	carried int // bytes, both ways
}

// socketsTo lists the connections that a node has made to a port.
func socketsTo(t *testing.T, node string, port uint16) []dialledSocket {
	t.Helper()
	table, err := cluster.Host(node).Run(t.Context(), "ss", "-HtniO", "state", "established", fmt.Sprintf("dport = :%d", port))
	check(t, err)
	var sockets []dialledSocket
	for line := range strings.Lines(table) {
		fields := strings.Fields(line) // received, queued, local, peer
		queued, err := strconv.Atoi(fields[1])
		check(t, err)
		local, err := netip.ParseAddrPort(fields[2])
		check(t, err)
		peer, err := netip.ParseAddrPort(fields[3])
		check(t, err)
		carried := 0
		for _, field := range fields {
			if name, count, _ := strings.Cut(field, ":"); name == "bytes_acked" || name == "bytes_received" {
				bytes, err := strconv.Atoi(count)
				check(t, err)
				carried += bytes
			}
		}
		sockets = append(sockets, dialledSocket{local.Port(), queued, peer.Addr(), carried})
	}
	return sockets
}

// linkSocket returns the connection of a node's link. Its port tells it from any other. Only while
// that is busy may there be a second, which carries far less.
func linkSocket(t *testing.T, node string) (socket dialledSocket) {
	t.Helper()
	eventually(t, "one link from "+node, func() error {
		sockets := socketsTo(t, node, linkPort)
		slices.SortFunc(sockets, func(a, b dialledSocket) int { return b.carried - a.carried })
		if len(sockets) != 1 && (len(sockets) != 2 || sockets[0].queued == 0) {
			return fmt.Errorf("its connections are %v", sockets)
		}
		socket = sockets[0]
		return nil
	})
	return socket
}

// awaitNewLinkSocket waits until the link has left one connection for another.
func awaitNewLinkSocket(t *testing.T, node string, old dialledSocket) {
	t.Helper()
	eventually(t, "a new connection from "+node, func() error {
		if linkSocket(t, node).port == old.port {
			return fmt.Errorf("the link still uses port %d", old.port)
		}
		return nil
	})
}
