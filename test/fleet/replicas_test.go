//go:build e2e && long

package fleet_test

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"culvert.dev/culvert/test/fleet"
	"culvert.dev/culvert/test/lab"
	"culvert.dev/culvert/test/testkit"
)

func TestLongThreeReplicas(t *testing.T) {
	ctx, c := t.Context(), newCluster(t)
	c.PublishAllServers()
	nodes, err := c.AddNodes(ctx, 1000, fleet.Connected())
	testkit.Check(t, err)
	var servers []*fleet.Server
	for range 3 {
		server, err := c.AddServer(ctx)
		testkit.Check(t, err)
		servers = append(servers, server)
	}
	testkit.Check(t, c.StartAgents(nodes))
	awaitLinks(t, servers, len(nodes))

	// No kubelet is here to kill it, so the agents must notice by themselves.
	t.Run("a replica hangs", func(t *testing.T) {
		testkit.Check(t, fleet.AskAll(ctx, servers[0].Socket, nodes, 1)) // Each agent is now as far as can be from its next heartbeat.
		testkit.Check(t, servers[2].Signal(syscall.SIGSTOP))
		stopped := time.Now()
		awaitLinks(t, servers[:2], len(nodes))
		took := time.Since(stopped)
		if t.Logf("its agents had left after %s", took.Round(100*time.Millisecond)); took > 20*time.Second {
			t.Error("docs/replicas.md allows 20 s")
		}
		testkit.Check(t, fleet.AskAll(ctx, servers[0].Socket, nodes, 1))
	})
}

// awaitLinks waits until the servers hold so many links together.
func awaitLinks(t *testing.T, servers []*fleet.Server, want int) {
	t.Helper()
	testkit.Check(t, lab.Await(t.Context(), fmt.Sprint(want, " links"), func(ctx context.Context) error {
		var counts []int
		total := 0
		for _, server := range servers {
			count, err := server.Metric(ctx, "culvert_server_links")
			if err != nil {
				return err
			}
			counts, total = append(counts, int(count)), total+int(count)
		}
		if total != want {
			return fmt.Errorf("the servers hold %v", counts)
		}
		return nil
	}))
}
