package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"culvert.dev/culvert/test/lab"
)

// Culvert's default ports.
const (
	namePort        = 10263
	metricsPort     = 10265
	agentHealthPort = 10266
)

// heartbeat is the default period of an idle link's keepalive.
const heartbeat = 14 * time.Second

// The chart's memory limits, in MiB.
const serverMemoryLimit, agentMemoryLimit = 2048, 64

// startCulvert runs the released programs with their default settings. Both get
// their certificates through CSRs.
func startCulvert(ctx context.Context, b *bench, t *tunnel, serverFlags []string) error {
	return startCulvertWith(ctx, b, t, serverFlags)
}

func startCulvertWith(ctx context.Context, b *bench, t *tunnel, moreForServer []string, moreForAgent ...string) error {
	control, err := b.controlPlane(ctx)
	if err != nil {
		return err
	}
	serverFlags, err := control.prepareServer(ctx, t.Site)
	if err != nil {
		return err
	}
	agentFlags, err := control.prepareAgent(ctx, t.Site)
	if err != nil {
		return err
	}
	profiling := fmt.Sprint("--profiling=", b.profiles != "")
	serverFlags = slices.Concat(serverFlags, []string{"--connect-socket=" + t.socket, profiling}, moreForServer)
	if err := t.startServer(ctx, limited(control.serverUser, serverMemoryLimit), b.program("culvert-server"), serverFlags...); err != nil {
		return err
	}
	agentFlags = slices.Concat(agentFlags, []string{"--server-address=" + t.uplink, profiling}, moreForAgent)
	return t.startAgent(limited(control.agentUser, agentMemoryLimit), b.program("culvert-agent"), agentFlags...)
}

// limited tells a program of its memory limit as the chart tells it.
func limited(user lab.User, mebibytes int) role {
	return role{user, []string{"env", fmt.Sprintf("GOMEMLIMIT=%dMiB", mebibytes/4*3)}}
}
