package server

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"culvert.dev/culvert/test/testkit"
)

func TestBadFlagsAreNamed(t *testing.T) {
	taken := testkit.Listen(t)
	inUse := fmt.Sprint("--bind-address=127.0.0.1 --link-port=", taken.Addr().(*net.TCPAddr).Port)

	for args, want := range map[string]string{
		"--node-name=":                    "--node-name is required",
		"--edge-selector=":                "--edge-selector: it is empty",
		"--edge-selector=a=b=c":           "--edge-selector: ",
		"--iptables-backend=pf":           "--iptables-backend: ",
		"--bind-address=eth0":             "--bind-address: ",
		"--allowed-sources=10.0.0.0/33":   `"10.0.0.0/33" is not an address or a range`,
		"--allowed-sources-dns=everyone":  `"--allowed-sources-dns" flag`,
		"--dns-upstream=dns.example.com":  "is not an IP address with an optional port",
		"--dns-port=10262":                "--dns-port: 10262 is also --link-port",
		"--name-port=10350":               "--name-port: 10350 is among the ports that --tls-ports-from",
		"--link-port=70000":               `"--link-port" flag`,
		"--link-port=0":                   "--link-port: 0 is too small",
		"--certificate-lifetime=59s":      "--certificate-lifetime: 59s is under the minimum of 1m",
		"--link-resume-window=61m":        "--link-resume-window: 1h1m0s is not from 1s to 1h",
		"--link-resume-window=0":          "--link-resume-window: 0s is not from 1s to 1h",
		"--approval=never":                `--approval: "never" is neither auto nor manual`,
		"--revoked-nodes=a,edge_1":        `"edge_1" is not a node's name`,
		"--revoked-configmap=a/b":         "--revoked-configmap: ",
		"--max-pending=-1":                "--max-pending: -1 is too small",
		"--approval=x --resync-period=0s": "nor manual\n--resync-period: 0s is too small",
		inUse:                             "--link-port: listen tcp",
	} {
		command := NewCommand()
		command.SetArgs(strings.Fields("--node-name=a --intercept=false " + args))
		if err := command.ExecuteContext(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}

func TestOnlyAStaleSocketIsReplaced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	first, err := replaceUnix(t.Context(), path)
	testkit.Check(t, err)
	if _, err := replaceUnix(t.Context(), path); err == nil {
		t.Error("took over a live socket")
	}
	first.(*net.UnixListener).SetUnlinkOnClose(false)
	first.Close()
	second, err := replaceUnix(t.Context(), path)
	if err != nil {
		t.Fatalf("a killed server's socket stayed: %v", err)
	}
	if info, _ := os.Stat(path); info.Mode().Perm() != 0o600 {
		t.Errorf("the socket's mode is %s", info.Mode())
	}
	second.Close()

	os.WriteFile(path, []byte("precious"), 0o600)
	if _, err := replaceUnix(t.Context(), path); err == nil {
		t.Error("replaced a file")
	}
}
