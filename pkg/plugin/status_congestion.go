package plugin

import (
	"fmt"
	"slices"

	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

func printableCongestion(c statusapi.Congestion) statusapi.Congestion {
	return statusapi.Congestion{AgentCongestion: terminal.Line(c.AgentCongestion), ServerCongestion: terminal.Line(c.ServerCongestion)}
}

// warnOfCongestion prints one line for the agents that send without BBR, and one
// for the servers. An end that does not say is not blamed.
func (v *statusView) warnOfCongestion(nodes []nodeRow, members []memberRow) {
	var agents, servers []string
	note := func(agent, replica string, c statusapi.Congestion) {
		if c.AgentCongestion != "" && c.AgentCongestion != socket.BBR {
			agents = append(agents, agent)
		}
		if c.ServerCongestion != "" && c.ServerCongestion != socket.BBR {
			servers = append(servers, replica)
		}
	}
	for _, r := range nodes {
		note(r.Name, r.Replica, r.Congestion)
	}
	for _, r := range members {
		for _, link := range r.Links {
			note("member "+r.Name, link.Replica, link.Congestion)
		}
	}
	const text = `no BBR at the %s on %s, so on a lossy line copies %s are slow; run "modprobe tcp_bbr" there, and restart the %[1]s (docs/sites.md)`
	if len(agents) > 0 {
		terminal.Warn(v.ErrOut, text, "agent", nameAFew(agents), "from there")
	}
	if len(servers) > 0 {
		terminal.Warn(v.ErrOut, text, "server", nameAFew(servers), "to the edge")
	}
}

func nameAFew(names []string) string {
	const few = 3
	slices.Sort(names)
	if names = slices.Compact(names); len(names) > few {
		names = append(names[:few], fmt.Sprint(len(names)-few, " more"))
	}
	return route.Enumerate(names)
}
