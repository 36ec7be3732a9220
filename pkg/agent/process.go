package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/agent/internal/metrics"
	"culvert.dev/culvert/pkg/internal/daemon"
	"culvert.dev/culvert/pkg/internal/link"
)

const (
	healthRetry = time.Second
	// drainVariable is for a chart that cannot know whether the agent has --drain-timeout.
	drainVariable = "CULVERT_DRAIN_TIMEOUT"
)

// processFlags are the limits and the health endpoint, which both kinds of agent have.
type processFlags struct {
	healthAddress string
	maxStreams    int
	memory        daemon.Memory
	profiling     bool
	drainFlag     string
	drainTimeout  time.Duration // set by validate
}

func (p *processFlags) addFlags(flags *pflag.FlagSet, memory daemon.Memory) {
	p.memory = memory
	flags.StringVar(&p.healthAddress, "health-address", "127.0.0.1:10266", "where to serve /healthz, /readyz and /metrics")
	flags.IntVar(&p.maxStreams, "max-streams", 1024, "the most streams open at once")
	p.memory.AddFlag(flags)
	flags.BoolVar(&p.profiling, "profiling", false, "serve /debug/pprof on the health address")
	flags.StringVar(&p.drainFlag, "drain-timeout", "", "how long a replaced agent serves what it could not hand over (default: $"+drainVariable+", or 2m)")
}

func (p *processFlags) validate() (err error) {
	text := cmp.Or(p.drainFlag, os.Getenv(drainVariable), daemon.DefaultDrainTimeout.String())
	if p.drainTimeout, err = time.ParseDuration(strings.TrimSpace(text)); err != nil || p.drainTimeout < 0 {
		err = fmt.Errorf("--drain-timeout or $%s: %q is not a duration such as 90s or 2m", drainVariable, text)
	}
	return errors.Join(err, daemon.CheckPositive("max-streams", p.maxStreams))
}

func (p *processFlags) linkConfig() link.Config {
	return link.Config{Budget: p.memory.Plan(p.maxStreams).Budget(), MaxStreams: p.maxStreams}
}

func (p *processFlags) listenForHealth(ctx context.Context) (net.Listener, error) {
	return new(net.ListenConfig).Listen(ctx, "tcp", p.healthAddress)
}

// serveHealth waits for a port that another program has, since the tunnel works without it.
func (p *processFlags) serveHealth(ctx context.Context, listen func(context.Context) (net.Listener, error), outcomes *metrics.Counts, ready func() error) error {
	scrape := metrics.Handler(func(page metrics.Page) {
		var linked float64
		if ready() == nil {
			linked = 1
		}
		page.Gauge("culvert_agent_linked", "Whether the agent has a link to a server.", linked)
		page.CounterBy("culvert_agent_streams_total", "Streams that a server opened, by outcome.", "outcome", outcomes)
	})
	for told := false; ; told = true {
		listener, err := listen(ctx)
		switch {
		case ctx.Err() != nil:
		case err == nil:
			return daemon.ServeStatus(ctx, listener, daemon.StatusRoutes(scrape, ready, p.profiling))
		case !errors.Is(err, syscall.EADDRINUSE):
			return fmt.Errorf("--health-address: %w", err)
		case !told:
			klog.FromContext(ctx).Error(err, "Another program has the health port, so readiness says nothing of the link; "+
				"set the chart's agent.healthPort, or --health-address, to a free one")
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(healthRetry):
		}
	}
}
