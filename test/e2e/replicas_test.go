//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"culvert.dev/culvert/test/lab"
)

func TestReplicas(t *testing.T) {
	begin(t)
	// The lab gives cubic only to default routes, and the real host's own default may be BBR.
	for from, to := range map[string]string{lab.Cloud1: lab.Cloud2, lab.Cloud2: lab.Cloud1} {
		route := fmt.Sprint(cluster.Host(to).IPv4(), " dev eth0")
		configure(t, cluster.Host(from), "route add "+route+" congctl cubic", "route delete "+route)
	}
	renewAgents(t) // The apiserver's pooled connections would keep the links where they are.
	echo := holdExec(t, lab.EdgeA)
	threeReplicas(t)
	t.Run("idle links even out", func(t *testing.T) { testEveningOut(t, echo) })
	t.Run("an agent that reaches one replica answers from every host", testForwarding)
	t.Run("links use BBR where they may", testBBR)
	t.Run("a replica's pages need a token", testPagesNeedAToken)
	t.Run("an agent that resumes at another replica keeps its streams", testResumingElsewhere)
	t.Run("a replica is killed", testKilledReplica)
	t.Run("a replica hangs", testHungReplica)
	t.Run("the leader's packets are dropped", testSilentLeader)
	t.Run("the apiserver is stopped", testWithoutAPIServer)
}

func testEveningOut(t *testing.T, echo func(*testing.T, int)) {
	requests := startBarrage(t, 500*time.Millisecond, hostCallers(t, replicaHosts...))
	took := eventually(t, "one link at each replica", func() error {
		holders, err := linkHolders(lab.Cloud1)
		if hosts := slices.Sorted(maps.Values(holders)); err == nil && (!slices.Equal(hosts, replicaHosts) || holders[lab.EdgeA] != lab.Cloud1) {
			return fmt.Errorf("the links are at %v", holders)
		}
		return errors.Join(err, oneLinkEach())
	})
	t.Logf("the links evened out after %s more", took.Round(100*time.Millisecond))
	for _, calls := range requests.finish() {
		for _, call := range calls {
			check(t, call.err)
		}
	}
	echo(t, 1<<16)
}

func testForwarding(t *testing.T) {
	gatherAgents(t, lab.Cloud2)
	confine(t, lab.Cloud2, linkedEdges...)
	for _, host := range replicaHosts {
		outcome, links := `outcome="Forwarded"`, 0.0
		if host == lab.Cloud2 {
			outcome, links = `outcome="Tunnelled"`, 3
		}
		before := metric(t, server, host, "culvert_server_connections_total", outcome)
		callers := localCallers(t, host)
		check(t, askAll(callers))
		if got := metric(t, server, host, "culvert_server_connections_total", outcome) - before; got != float64(len(callers)) {
			t.Errorf("%s counted %v connections with %s, want %d", host, got, outcome, len(callers))
		}
		if got := metric(t, server, host, "culvert_server_links"); got != links {
			t.Errorf("%s holds %v links, want %v", host, got, links)
		}
	}
	reach(t, lab.EdgeA)
}

// sendsWith returns nil if a host has connections that match a filter of ss(8), and all use that congestion control.
func sendsWith(t *testing.T, host, match, congestion string) error {
	table, err := cluster.Host(host).Run(t.Context(), "ss", "-HOtin", "state", "established", match)
	if err == nil && strings.Count(table, " "+congestion+" ") != len(strings.Split(strings.TrimSpace(table), "\n")) {
		return fmt.Errorf("want %s on %s for %q, which has:\n%s", congestion, host, match, table)
	}
	return err
}

func testBBR(t *testing.T) {
	const node, holder = lab.EdgeA, lab.Cloud2
	dialled, accepted := fmt.Sprint("dport = :", linkPort), fmt.Sprint("sport = :", linkPort)
	gatherAgents(t, holder)
	confine(t, holder, node)
	for _, host := range []string{node, holder, lab.Cloud1} {
		eventually(t, "BBR on "+host, func() error { return sendsWith(t, host, dialled+" or "+accepted, "bbr") })
	}
	if said := runPlugin(t, "status"); strings.Contains(said, "BBR") {
		t.Error("status warns of links that use BBR")
	}

	// A locked route refuses BBR to a socket, as a kernel without it does.
	for _, name := range []string{node, holder} {
		route := strings.TrimSpace(shell(t, name, "ip -4 route show default"))
		configure(t, cluster.Host(name), "route replace "+strings.Replace(route, "congctl", "congctl lock", 1), "route replace "+route)
	}
	replacePod(t, agent, node)
	awaitPod(t, agent, node, lab.PodReady)
	awaitAllAt(t, holder)
	check(t, sendsWith(t, node, dialled, "cubic"))
	eventually(t, "exec", func() error { return tryExec(t, node) })
	check(t, contains(runPlugin(t, "status"), "no BBR at the agent on "+node+",", "no BBR at the server on "+holder+","))
	if row := statusRows(t)[node]; row.AgentCongestion != "cubic" || row.ServerCongestion != "cubic" {
		t.Errorf("status gives %+v", row)
	}
}

func testResumingElsewhere(t *testing.T) {
	gatherAgents(t, lab.Cloud2)
	echo := holdExec(t, lab.EdgeA)
	freeAgents(t, lab.EdgeA)
	confine(t, thirdCloud, lab.EdgeA)
	echo(t, 1<<20)
	awaitLog(t, agent, lab.EdgeA, fmt.Sprintf("address=%q", at(cluster.Host(thirdCloud).IPv4(), linkPort)), "resumed=true")
	check(t, heldAt(lab.Cloud2, lab.EdgeA))
	check(t, askAll(hostCallers(t, replicaHosts...)))
}

func testKilledReplica(t *testing.T) {
	const victim = lab.Cloud2
	gatherAgents(t, victim)
	reach(t, lab.EdgeA) // The apiserver keeps this connection for later.
	callers := hostCallers(t, hostsBut(victim)...)
	// The kubelet starts the server again at once, and that one must not be the rescue.
	filter(t, cluster.Host(victim), fmt.Sprintf("tcp dport %d tcp flags syn reject with tcp reset", linkPort))

	freeAgents(t, linkedEdges...)
	found, err := cluster.Node(victim).Signal("culvert-server", syscall.SIGKILL)
	if !found || err != nil {
		t.Fatalf("killing the server: found %v, error %v", found, err)
	}
	killed := time.Now()
	requests := startBarrage(t, 200*time.Millisecond, callers)
	requests.awaitAnswers(t, killed, linkPatience)
	requests.finish()
	by(t, killed.Add(linkPatience), "logs", func() error { return tryLogs(t, lab.EdgeA) })
	reach(t, lab.EdgeA)

	check(t, cluster.Host(victim).Heal(t.Context()))
	awaitMesh(t)
}

func testHungReplica(t *testing.T) {
	const victim = thirdCloud
	gatherAgents(t, victim)
	own, others := localCallers(t, victim), localCallers(t, hostsBut(victim)...)
	check(t, askAll(others)) // Each agent is now as far as can be from its next heartbeat.
	freeAgents(t, linkedEdges...)
	// The kubelet kills the server at about the time when the agents notice, and its resets must not be their rescue.
	for _, node := range linkedEdges {
		filter(t, cluster.Site(node).Host, fmt.Sprintf("tcp sport %d tcp flags rst drop", linkPort))
	}

	found, err := cluster.Node(victim).Signal("culvert-server", syscall.SIGSTOP)
	if !found || err != nil {
		t.Fatalf("stopping the server: found %v, error %v", found, err)
	}
	stopped := time.Now()
	requests := startBarrage(t, 250*time.Millisecond, others)
	requests.awaitAnswers(t, stopped, hangLimit)
	requests.finish()
	by(t, stopped.Add(2*hangLimit), "the host's own callers", func() error { return askAll(own) })
	awaitMesh(t)
}

func testSilentLeader(t *testing.T) {
	// The lab's one apiserver is on the first host, so another must be the victim.
	for awaitLeader(t, replicaHosts...) == lab.Cloud1 {
		replacePod(t, server, lab.Cloud1)
		awaitMesh(t)
	}
	victim := awaitLeader(t, replicaHosts...)
	gatherAgents(t, victim)
	pods := slices.Concat(readyPods(t, server, replicaHosts...), readyPods(t, agent, linkedEdges...))
	silenced := survivesSilence(t, victim, lab.EdgeA)

	awaitLeader(t, hostsBut(victim)...)
	t.Logf("another replica led after %s", time.Since(silenced).Round(100*time.Millisecond))
	awaitLeader(t, replicaHosts...)
	check(t, cluster.Host(victim).Heal(t.Context()))
	awaitMesh(t)
	sameProcesses(t, pods)
}

// survivesSilence drops all packets of the host that holds the links, and checks
// that the other hosts soon reach every node again, and the apiserver these.
func survivesSilence(t *testing.T, victim string, nodes ...string) (silenced time.Time) {
	t.Helper()
	callers := localCallers(t, hostsBut(victim)...)
	reach(t, nodes...)        // The apiserver keeps a connection to each, through the victim.
	check(t, askAll(callers)) // Each agent is now as far as can be from its next heartbeat.

	freeAgents(t, linkedEdges...)
	filter(t, cluster.Host(victim), "drop")
	silenced = time.Now()
	requests := startBarrage(t, 250*time.Millisecond, callers)
	requests.awaitAnswers(t, silenced, hangLimit)
	requests.cease()
	// An agent may notice the silence before the apiserver's replica does, which alone can end what is pooled.
	by(t, silenced.Add(heartbeatPeriod+linkPatience), "the streams through the victim to end", func() error {
		if open := metric(t, server, lab.Cloud1, "culvert_server_streams_open"); open > 0 {
			return fmt.Errorf("%v are open", open)
		}
		return nil
	})
	reach(t, nodes...)
	requests.finish()
	return silenced
}

func testWithoutAPIServer(t *testing.T) {
	servers := readyPods(t, server, replicaHosts...)
	callers := hostCallers(t, replicaHosts...)
	check(t, scrapeAll(callers))

	t.Run("stopped", func(t *testing.T) {
		stopAPIServer(t)
		check(t, scrapeAll(callers))

		edge := cluster.Node(lab.EdgeB)
		before, err := edge.Processes("culvert-agent")
		check(t, err)
		_, err = edge.Signal("culvert-agent", syscall.SIGKILL)
		check(t, err)
		eventually(t, "a new agent to link", func() error {
			if now, err := edge.Processes("culvert-agent"); err != nil || len(now) == 0 || slices.Equal(now, before) {
				return fmt.Errorf("the agent was %v, and is %v (error: %v)", before, now, err) //nolint:errorlint // err may be nil
			}
			return askAll(callers)
		})
		for _, host := range replicaHosts {
			_, err := status(server, host, "/readyz")
			check(t, err)
		}
	})

	awaitLeader(t, replicaHosts...)
	awaitMesh(t)
	sameProcesses(t, servers)
}
