//go:build e2e && long

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"culvert.dev/culvert/test/lab"
)

// The limits that TestLongGuards sets.
const (
	fewPendingPerSource = 6
	fewPending          = 10
	fewStreams          = 4
	fewCSRs             = 3
	smallHeader         = 4096
	briefHandshake      = 5 * time.Second
)

// TestLongGuards shares one change of the release among its parts.
func TestLongGuards(t *testing.T) {
	begin(t)
	scraper, bystander := addHost(t, "scraper", lab.Cloud), addHost(t, "bystander", lab.Cloud)

	upgrade(t, "--set", fmt.Sprintf(
		"limits.pendingPerSource=%d,limits.pending=%d,limits.streamsPerLink=%d,limits.csrsPerNodePerMinute=%d,limits.headerBytes=%d,limits.handshakeTimeout=%s",
		fewPendingPerSource, fewPending, fewStreams, fewCSRs, smallHeader, briefHandshake),
		"--set", "limits.handshakesPerSecond=2", "--set", "server.auditLog=true",
		"--set", fmt.Sprintf("allowedSources.metrics={%s}", scraper.IPv4()), "--set", fmt.Sprintf("allowedSources.dns={%s}", bystander.IPv4()))
	a := newLooseAgent(t, "busy", true)
	a.start(t)
	eventually(t, "the tunnel", a.ask)

	t.Run("audit log", func(t *testing.T) { testAuditLog(t, a, scraper) })
	sideBySide(t, map[string]func(*testing.T){
		"sources narrowed per port": func(t *testing.T) {
			wantServed(t, scraper, "address name http metrics")
			wantServed(t, bystander, "address name http dns/udp dns/tcp")
		},
		"CSRs per node":    testCSRLimit,
		"streams per link": func(t *testing.T) { testStreamLimit(t, a) },
	})
	t.Run("header size", func(t *testing.T) { testHeaderLimit(t, scraper) })

	open := openEcho(t, lab.EdgeA)
	sideBySide(t, map[string]func(*testing.T){
		"unidentified at a door":        func(t *testing.T) { testPendingLimits(t, httpPort, scraper, bystander) },
		"unidentified at the link port": func(t *testing.T) { testPendingLimits(t, linkPort, scraper, bystander) },
	})
	t.Run("handshakes a second", func(t *testing.T) { testHandshakeRate(t, scraper, bystander) })
	open.echo(t, "undisturbed")
}

func testAuditLog(t *testing.T, a *looseAgent, from *lab.Host) {
	const secret, bodySize = "s3cr3t", 60000
	type record struct {
		Time                        time.Time
		Source, Door, Node, Outcome string
		Port                        uint16
		BytesToNode, BytesFromNode  int
		Seconds                     float64
	}
	began := time.Now()
	for _, node := range []string{a.Name, "nobody"} {
		answerTo(t, from, httpPort, fmt.Sprintf("POST /%s HTTP/1.1\r\nHost: %s:%d\r\nAuthorization: Bearer %[1]s\r\n"+
			"Connection: close\r\nContent-Length: %[4]d\r\n\r\n%[5]s", secret, node, kubeletPort, bodySize, strings.Repeat(secret, bodySize/len(secret))))
	}
	check(t, askKubelet(t, cluster.Host(lab.Cloud2), serviceIP(t, "culvert"), lab.EdgeB, lab.EdgeB))
	check(t, askKubelet(t, cluster.ControlPlane(), cluster.Host(lab.EdgeA).IPv4(), "", lab.EdgeA))

	records := map[string]record{}
	eventually(t, "a line for each stream", func() error {
		var found []string
		for line := range strings.Lines(podLog(t, server, lab.Cloud1)) {
			var r record
			if json.Unmarshal([]byte(line), &r) == nil && r.Time.After(began) {
				records[r.Door+" "+r.Node] = r
				found = append(found, fmt.Sprintf("%s %s:%d %s", r.Door, r.Node, r.Port, r.Outcome))
			}
		}
		slices.Sort(found)
		if want := []string{"address edge-a:10250 Tunnelled", "http :10250 UnknownNode", "http busy:10250 Tunnelled", "name edge-b:10250 Tunnelled"}; !slices.Equal(found, want) {
			return fmt.Errorf("got %q, want %q", found, want)
		}
		return nil
	})
	if r := records["http "+a.Name]; !strings.HasPrefix(r.Source, from.IPv4().String()+":") || r.BytesToNode < bodySize || r.BytesToNode > bodySize+300 ||
		r.BytesFromNode < len("hello from busy") || r.BytesFromNode > 300 || r.Seconds <= 0 || r.Seconds > time.Since(began).Seconds() {
		t.Errorf("an upload of %d bytes from %s was recorded as %+v", bodySize, from.IPv4(), r)
	}
	if strings.Contains(podLog(t, server, lab.Cloud1), secret) {
		t.Error("the server's output holds part of a request")
	}
}
