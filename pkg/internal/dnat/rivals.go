package dnat

import (
	"slices"
	"strconv"
	"strings"

	"culvert.dev/culvert/pkg/internal/overview"
)

// Rivals returns the rules, in either backend and family, by which another
// tunnel takes this host's connections to the given ports. It changes nothing.
func Rivals(ports []uint16) []overview.Rule {
	var programs programs
	var rivals []overview.Rule
	for _, f := range families() {
		for _, backend := range []Backend{NFT, Legacy} {
			program := programs.reader(backend, f, natTable)
			if program == nil {
				continue
			}
			rules, _ := program.rules("OUTPUT") // A backend that the kernel lacks has no rules.
			for _, rule := range rules {
				if isRival(rule, ports) {
					rivals = append(rivals, overview.Rule{Program: program.name, Spec: strings.TrimPrefix(rule, "-A ")})
				}
			}
		}
	}
	return rivals
}

// isRival is true of a jump to yurt-tunnel's chain, which KubeEdge uses too, and
// of a translation that names one of the ports.
func isRival(rule string, ports []uint16) bool {
	var target, destinations string
	words := strings.Fields(rule)
	for i := 1; i < len(words)-1; i++ {
		switch words[i] {
		case "-j":
			target = words[i+1]
		case "--dport", "--dports":
			if words[i-1] != "!" {
				destinations = words[i+1]
			}
		}
	}
	listed := slices.ContainsFunc(ports, func(port uint16) bool {
		return slices.Contains(strings.Split(destinations, ","), strconv.Itoa(int(port)))
	})
	return target == yurtChain || listed && (target == "DNAT" || target == "REDIRECT")
}
