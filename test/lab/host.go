package lab

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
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

// namespace returns the name that "ip netns" knows the host by.
func (h *Host) namespace() string { return h.lab.prefix() + "." + h.Name }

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
	cmd := exec.CommandContext(ctx, "nsenter", append([]string{"--net=/run/netns/" + h.namespace(), "--", program}, args...)...)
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

func (l *Lab) hosts() []*Host {
	entries, _ := os.ReadDir(l.Path("hosts")) // A lab that is down has none.
	hosts := make([]*Host, len(entries))
	for i, entry := range entries {
		hosts[i] = l.Host(entry.Name())
	}
	return hosts
}
