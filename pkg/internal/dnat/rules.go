package dnat

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/coreos/go-iptables/iptables"
)

const (
	natTable = "nat"
	chain    = "CULVERT"

	portsPerRule = 15 // the most that the multiport match takes
)

// hooks are the built-in chains that jump to ours: for the host's own
// connections, and for those of its pods.
func hooks() []string { return []string{"OUTPUT", "PREROUTING"} }

// Rules are spelt as "iptables -S" prints them, so that comparing text tells
// whether the kernel is up to date.

func jumpRule(hook string) string {
	return "-A " + hook + ` -p tcp -m comment --comment "culvert: connections to edge nodes" -j ` + chain
}

func chainRules(f family, ports []uint16, door netip.Addr, doorPort uint16) []string {
	rules := []string{
		fmt.Sprintf("-A %s -m set ! --match-set %s dst -j RETURN", chain, f.set),
		// Covers an address that moves to this host between two syncs.
		fmt.Sprintf("-A %s -m addrtype --dst-type LOCAL -j RETURN", chain),
	}
	for group := range slices.Chunk(ports, portsPerRule) {
		numbers := make([]string, len(group))
		for i, port := range group {
			numbers[i] = strconv.Itoa(int(port))
		}
		match := fmt.Sprintf("-A %s -p tcp -m multiport --dports %s", chain, strings.Join(numbers, ","))
		if door.IsValid() {
			// REDIRECT drops what arrives on an interface without an address,
			// as a pod's packets do under Calico.
			rules = append(rules, fmt.Sprintf("%s -m addrtype ! --src-type LOCAL -j DNAT --to-destination %s",
				match, netip.AddrPortFrom(door, doorPort)))
		}
		rules = append(rules, fmt.Sprintf("%s -j REDIRECT --to-ports %d", match, doorPort))
	}
	return rules
}

func leadsToChain(rule string) bool {
	return strings.HasSuffix(rule, " -j "+chain) || strings.HasSuffix(rule, " -g "+chain)
}

func deletion(rule string) string { return "-D" + strings.TrimPrefix(rule, "-A") }

// repairJump returns the commands that leave exactly one jump among a hook's
// rules, behind kube-proxy's: the first translation wins, and a node that
// claims a Service's address must not receive that Service's traffic.
func repairJump(hook string, rules []string) []string {
	var jumps []string
	overtakes := false
	for _, rule := range rules {
		if leadsToChain(rule) {
			jumps = append(jumps, rule)
		} else if len(jumps) > 0 && strings.HasSuffix(rule, " -j KUBE-SERVICES") {
			overtakes = true
		}
	}
	if !overtakes && slices.Equal(jumps, []string{jumpRule(hook)}) {
		return nil
	}
	var commands []string
	for _, jump := range jumps {
		commands = append(commands, deletion(jump))
	}
	return append(commands, jumpRule(hook))
}

// syncRules makes the chain hold the wanted rules and the hooks jump to it.
func (p *program) syncRules(ctx context.Context, wanted []string) (changed bool, err error) {
	current, err := p.rules(chain)
	if err != nil {
		return false, err
	}
	var commands []string
	if !slices.Equal(current, wanted) {
		commands = append([]string{":" + chain + " - [0:0]"}, wanted...) // Creates or empties the chain.
	}
	for _, hook := range hooks() {
		rules, err := p.rules(hook)
		if err != nil {
			return false, err
		}
		commands = append(commands, repairJump(hook, rules)...)
	}
	if len(commands) == 0 {
		return false, nil
	}
	return true, p.commit(ctx, commands)
}

// removeRules deletes the chain and every rule that leads to it.
func (p *programs) removeRules(ctx context.Context, backend Backend, f family) error {
	program := p.reader(backend, f, natTable)
	if program == nil {
		return nil
	}
	exists, err := program.ChainExists(natTable, chain)
	if err != nil && !unsupported(err) {
		return err
	}
	if !exists {
		return nil
	}
	var rules []string
	for _, hook := range hooks() {
		more, err := program.rules(hook)
		if err != nil {
			return err
		}
		rules = append(rules, more...)
	}
	if program.commit(ctx, removal(rules)) == nil {
		return nil
	}
	// Somebody added a jump elsewhere. The whole table comes second because it
	// can be huge, or hold native nft rules that iptables refuses to list.
	table, err := program.run(ctx, "-save", "", "-t", natTable)
	if err != nil {
		return err
	}
	return program.commit(ctx, removal(strings.Split(table, "\n")))
}

func removal(rules []string) []string {
	var commands []string
	for _, rule := range rules {
		if leadsToChain(rule) {
			commands = append(commands, deletion(rule))
		}
	}
	return append(commands, "-F "+chain, "-X "+chain)
}

// rules lists a nat chain. A missing chain has none.
func (p *program) rules(name string) ([]string, error) {
	lines, err := p.List(natTable, name)
	if failure, ok := errors.AsType[*iptables.Error](err); ok && failure.ExitStatus() == 1 && !unsupported(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(lines, func(line string) bool { return !strings.HasPrefix(line, "-A ") }), nil
}

// commit applies all commands to the nat table, or none.
func (p *program) commit(ctx context.Context, commands []string) error {
	script := "*" + natTable + "\n" + strings.Join(commands, "\n") + "\nCOMMIT\n"
	_, err := p.run(ctx, "-restore", script, "--noflush", "--wait", strconv.Itoa(lockWaitSeconds))
	return err
}
