package dnat

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"
)

// Backend is one of the kernel's two stores of iptables rules.
type Backend string

// The backends. Auto follows the host's kubelet.
const (
	Auto   Backend = ""
	NFT    Backend = "nft"
	Legacy Backend = "legacy"
)

const (
	lockWaitSeconds = 5
	commandTimeout  = 30 * time.Second
)

// ParseBackend reads "auto", "nft" or "legacy".
func ParseBackend(name string) (Backend, error) {
	switch backend := Backend(name); backend {
	case "auto", Auto:
		return Auto, nil
	case NFT, Legacy:
		return backend, nil
	}
	return Auto, fmt.Errorf("%q is not an iptables backend; use auto, nft or legacy", name)
}

func (b Backend) other() Backend {
	if b == NFT {
		return Legacy
	}
	return NFT
}

// program is the iptables command for one backend and family.
type program struct {
	*iptables.IPTables
	name string
}

// programs finds iptables commands and keeps those it found. The zero value is ready.
type programs struct {
	found map[string]*program
}

// find prefers a command named after the backend, and else takes the plain
// name if that is the same backend.
func (p *programs) find(backend Backend, f family) (*program, error) {
	fullName := f.command + "-" + string(backend)
	if known := p.found[fullName]; known != nil {
		return known, nil
	}
	name := fullName
	if _, err := exec.LookPath(name); err != nil {
		if backendOf(f.command) != backend {
			return nil, err
		}
		name = f.command
	}
	client, err := iptables.New(iptables.Path(name), iptables.Timeout(lockWaitSeconds))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if p.found == nil {
		p.found = map[string]*program{}
	}
	p.found[fullName] = &program{client, name}
	return p.found[fullName], nil
}

// backendOf returns the backend that a command writes to, or Auto if it does not run.
func backendOf(command string) Backend {
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	defer cancel()
	version, err := exec.CommandContext(ctx, command, "--version").Output()
	switch {
	case err != nil:
		return Auto
	case bytes.Contains(version, []byte("nf_tables")):
		return NFT
	}
	return Legacy
}

// reader returns the command with which to look at a table, or nil if there is
// nothing to see. Merely listing a legacy table creates it, and then every nft
// command on the host warns, and other programs' detection can go wrong.
func (p *programs) reader(backend Backend, f family, table string) *program {
	if backend == Legacy {
		names, _ := os.ReadFile(f.legacyTables) // Absent until the module is loaded.
		if !slices.Contains(strings.Fields(string(names)), table) {
			return nil
		}
	}
	program, _ := p.find(backend, f)
	return program
}

func (p *programs) hasChain(backend Backend, f family, table, name string) bool {
	program := p.reader(backend, f, table)
	if program == nil {
		return false
	}
	exists, _ := program.ChainExists(table, name)
	return exists
}

// detect returns the backend that the host uses: where the kubelet left its
// hint, else where others keep NAT rules, else nft if it works.
func (p *programs) detect() Backend {
	for _, backend := range []Backend{NFT, Legacy} {
		for _, f := range families() {
			if p.hasChain(backend, f, "mangle", "KUBE-IPTABLES-HINT") {
				return backend
			}
		}
	}
	ipv4 := families()[0]
	nftRules, nftWorks := p.foreignRules(NFT, ipv4)
	if legacyRules, _ := p.foreignRules(Legacy, ipv4); legacyRules > nftRules {
		return Legacy
	}
	if !nftWorks {
		if _, err := p.find(Legacy, ipv4); err == nil {
			return Legacy
		}
	}
	return NFT
}

// foreignRules counts other programs' rules at the nat table's entry points.
func (p *programs) foreignRules(backend Backend, f family) (count int, works bool) {
	program := p.reader(backend, f, natTable)
	if program == nil {
		return 0, false
	}
	for _, hook := range append(hooks(), "POSTROUTING") {
		rules, err := program.rules(hook)
		if err != nil {
			return 0, !unsupported(err)
		}
		count += len(slices.DeleteFunc(rules, leadsToChain))
	}
	return count, true
}

// unsupported reports whether err says that the kernel lacks a backend or
// family altogether. iptables tells that from other faults only in words.
func unsupported(err error) bool {
	return slices.ContainsFunc([]string{
		"not supported",
		"Table does not exist",
		"generation id: Invalid argument",
	}, func(words string) bool { return strings.Contains(err.Error(), words) })
}

// run starts the command's "-save" or "-restore" companion, which go-iptables lacks.
func (p *program) run(ctx context.Context, suffix, input string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	var complaint strings.Builder
	cmd := exec.CommandContext(ctx, p.name+suffix, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &complaint
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s%s: %w: %s", p.name, suffix, err, &complaint)
	}
	return string(output), nil
}
