//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"culvert.dev/culvert/test/lab"
)

const probeRequest = "GET /healthz HTTP/1.1\r\nHost: nobody\r\nConnection: close\r\n\r\n"

// dialServer returns nil if the server reset the connection before the dial had returned.
func dialServer(t *testing.T, from *lab.Host, port uint16) net.Conn {
	conn, err := from.DialContext(t.Context(), "tcp", at(cluster.ControlPlane().IPv4(), port))
	if err != nil {
		return nil
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

// answerTo returns all that one of the server's ports says to a request.
func answerTo(t *testing.T, from *lab.Host, port uint16, request string) string {
	t.Helper()
	conn := dialServer(t, from, port)
	if conn == nil {
		return ""
	}
	defer conn.Close()
	io.WriteString(conn, request)
	return awaitCut(t, conn)
}

// served reports which of the server's fenced ports answer a host.
func served(t *testing.T, from *lab.Host) (ports []string) {
	t.Helper()
	target := cluster.ControlPlane().IPv4()
	for _, p := range []struct {
		name   string
		number uint16
	}{{"address", addressPort}, {"name", namePort}, {"http", httpPort}, {"metrics", metricsPort}} {
		if answerTo(t, from, p.number, probeRequest) != "" {
			ports = append(ports, p.name)
		}
	}
	for _, network := range []string{"udp", "tcp"} {
		if (resolver{from, network, at(target, dnsPort)}).resolves(t, lab.EdgeA, serviceIP(t, "culvert")) == nil {
			ports = append(ports, "dns/"+network)
		}
	}
	return ports
}

func wantServed(t *testing.T, from *lab.Host, want string) {
	t.Helper()
	if got := strings.Join(served(t, from), " "); got != want {
		t.Errorf("%s is served at %q, want %q", from.Name, got, want)
	}
}

func TestOutsidersGetNothing(t *testing.T) {
	begin(t)
	wantServed(t, addHost(t, "insider", lab.Cloud), "address name http metrics dns/udp dns/tcp")
	outsider := addHost(t, "outsider", lab.WAN)
	wantServed(t, outsider, "")
	for _, port := range []string{"address", "name", "http", "metrics", "dns"} {
		label := fmt.Sprintf("port=%q", port)
		if metric(t, server, lab.Cloud1, "culvert_server_denied_sources_total", label) == 0 {
			t.Errorf("nothing was counted for %s", label)
		}
		awaitLog(t, server, lab.Cloud1, fmt.Sprintf("%s source=%q", label, outsider.IPv4()))
	}
}
