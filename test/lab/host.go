package lab

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/vishvananda/netns"
)

// Host is one network namespace. Commands on it see the real machine's files and processes.
type Host struct {
	Name string
	lab  *Lab
}

// Host returns the named host: a node, a router, or one made by AddHost.
func (l *Lab) Host(name string) *Host { return &Host{Name: name, lab: l} }

// ControlPlane returns the host of etcd and the apiserver.
func (l *Lab) ControlPlane() *Host { return l.Host(Cloud1) }

// Namespace returns the name that "ip netns" knows the host by.
func (h *Host) Namespace() string { return h.lab.prefix() + "." + h.Name }

// Path returns a path in the host's folder.
func (h *Host) Path(elem ...string) string {
	return h.lab.Path("hosts", h.Name, filepath.Join(elem...))
}

// IPv4 returns the host's address; a NAT router's is its public one.
func (h *Host) IPv4() netip.Addr { return h.record().IPv4 }

// IPv6 is IPv4 for the other family.
func (h *Host) IPv6() netip.Addr { return h.record().IPv6 }

// Command prepares a program to run on the host. The process started is the program itself.
func (h *Host) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "nsenter", append([]string{"--net=/run/netns/" + h.Namespace(), "--", program}, args...)...)
	cmd.Env = environment()
	cmd.WaitDelay = time.Second
	return cmd
}

// Run runs a program on the host and returns its standard output.
func (h *Host) Run(ctx context.Context, program string, args ...string) (string, error) {
	return Output(h.Command(ctx, program, args...))
}

// Output runs cmd and returns its standard output. An error holds its standard error.
func Output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// feed runs a program with lines as its input.
func (h *Host) feed(ctx context.Context, lines []string, program string, args ...string) error {
	cmd := h.Command(ctx, program, args...)
	cmd.Stdin = strings.NewReader(strings.Join(lines, "\n") + "\n")
	_, err := Output(cmd)
	return err
}

// IP runs commands of ip(8), such as "route add blackhole 192.168.1.10".
func (h *Host) IP(ctx context.Context, commands ...string) error {
	return h.feed(ctx, commands, "ip", "-batch", "-")
}

// NFT applies commands of nft(8) in one transaction.
func (h *Host) NFT(ctx context.Context, commands ...string) error {
	return h.feed(ctx, commands, "nft", "-f", "-")
}

// environment is this process's, less the proxies, which no host can reach.
func environment() []string {
	var kept []string
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); !strings.HasSuffix(strings.ToLower(name), "_proxy") {
			kept = append(kept, variable)
		}
	}
	return kept
}

// Do calls f on a thread inside the host. Sockets that f opens stay there;
// goroutines that it starts are not inside.
func (h *Host) Do(f func() error) error {
	inside, err := netns.GetFromName(h.Namespace())
	if err != nil {
		return fmt.Errorf("entering host %s: %w", h.Name, err)
	}
	defer inside.Close()

	result := make(chan error, 1)
	go func() { result <- visit(inside, f) }()
	return <-result
}

// visit leaves its thread locked if it cannot bring it home, so that the thread ends with the goroutine.
func visit(inside netns.NsHandle, f func() error) error {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer home.Close()
	if err := netns.Set(inside); err != nil {
		return err
	}
	err = f()
	if netns.Set(home) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

// DialContext dials from the host. The address must be an IP literal, since a
// name would be looked up outside the lab.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, fmt.Errorf("dialing %s from %s: %w", address, h.Name, err)
	}
	err = h.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Listen listens on the host.
func (h *Host) Listen(network, address string) (l net.Listener, err error) {
	err = h.Do(func() error {
		l, err = net.Listen(network, address)
		return err
	})
	return l, err
}

// ListenPacket listens for datagrams on the host.
func (h *Host) ListenPacket(network, address string) (conn net.PacketConn, err error) {
	err = h.Do(func() error {
		conn, err = net.ListenPacket(network, address)
		return err
	})
	return conn, err
}

// HTTPClient returns a client that makes a new connection from the host for each request.
func (h *Host) HTTPClient() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}, Timeout: 30 * time.Second}
}

// Sysctl sets one of the host's own settings below net, such as "ipv4/ip_forward".
func (h *Host) Sysctl(name, value string) error {
	if !filepath.IsLocal(name) {
		return fmt.Errorf("%q is not a network setting", name)
	}
	return h.Do(func() error { return os.WriteFile(filepath.Join("/proc/sys/net", name), []byte(value), 0o644) })
}

// A record is what a process that attaches later must know about a host.
type record struct {
	IPv4, IPv6 netip.Addr
	Network    Network // empty behind NAT
	Number     int     // the last part of its addresses on Network
	Node       *NodeSpec
}

// record returns the zero value for a host that does not exist.
func (h *Host) record() record {
	var r record
	if data, err := os.ReadFile(h.Path("host.json")); err != nil || json.Unmarshal(data, &r) != nil {
		return record{}
	}
	return r
}

func (h *Host) update(change func(*record)) error {
	r := h.record()
	change(&r)
	return writeJSON(h.Path("host.json"), r)
}

// writeJSON replaces a file in one step. Kubelets ignore the temporary file, as its name starts with a dot.
func writeJSON(path string, value any) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	partial := filepath.Join(filepath.Dir(path), "."+filepath.Base(path))
	if err := os.WriteFile(partial, data, 0o600); err != nil {
		return err
	}
	return os.Rename(partial, path)
}

func (l *Lab) hosts() []*Host {
	entries, _ := os.ReadDir(l.Path("hosts")) // A lab that is down has none.
	hosts := make([]*Host, len(entries))
	for i, entry := range entries {
		hosts[i] = l.Host(entry.Name())
	}
	return hosts
}
