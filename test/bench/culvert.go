package main

import (
	"context"
	"fmt"
	"slices"
)

// Culvert's default ports.
const (
	namePort        = 10263
	metricsPort     = 10265
	agentHealthPort = 10266
)

// The chart's memory limits, in MiB.
const serverMemoryLimit, agentMemoryLimit = 2048, 64

// startCulvert runs the released programs with their default settings. Both get
// their certificates through CSRs.
func startCulvert(ctx context.Context, b *bench, t *tunnel, extraFlags []string) error {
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
	serverFlags = slices.Concat(serverFlags, []string{"--connect-socket=" + t.socket, profiling}, extraFlags)
	if err := t.startServer(ctx, "env", limited(serverMemoryLimit, b.program("culvert-server"), serverFlags)...); err != nil {
		return err
	}
	return t.startAgent("env", limited(agentMemoryLimit, b.program("culvert-agent"), append(agentFlags, "--server-address="+t.uplink, profiling))...)
}

// limited returns env's arguments for a program that is told of its memory limit as the chart tells it.
func limited(mebibytes int, program string, flags []string) []string {
	return append([]string{fmt.Sprintf("GOMEMLIMIT=%dMiB", mebibytes/4*3), program}, flags...)
}
