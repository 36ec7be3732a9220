package main

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"culvert.dev/culvert/test/bench/internal/testbed"
	"culvert.dev/culvert/test/fleet"
	"culvert.dev/culvert/test/lab"
)

// rivalGroup is the number of agents in one process.
const rivalGroup = 1000

// startRival gives konnectivity the large fleet's nodes. Its server limits no
// storm, so its agents come at the rate that Culvert's server admits.
func (f *fleetRun) startRival(ctx context.Context) error {
	const adminPort, agentsPerSecond = 8095, 500
	rig := f.large.Rig
	host, err := rig.AddHost(ctx, konnectivity, lab.Cloud)
	if err != nil {
		return err
	}
	f.rival = &fleetServer{name: konnectivity, status: fleet.Status{Host: host, Port: adminPort}, socket: host.Path("connect.sock"), nodes: f.large.nodes}
	pair, err := rig.Certificate(lab.Subject{User: konnectivity, Addresses: []netip.Addr{host.IPv4()}})
	if err != nil {
		return err
	}
	ca, cert, key := rig.Path("ca.crt"), host.Path("tls.crt"), host.Path("tls.key")
	err = errors.Join(pair.Save(host.Path("tls")), host.Start("server", "env", "-i", f.program("bench/konnectivity-server"),
		"--v=0", "--mode=http-connect", "--uds-name="+f.rival.socket, "--server-port=0", "--proxy-strategies=destHost", "--enable-profiling",
		"--cluster-ca-cert="+ca, "--cluster-cert="+cert, "--cluster-key="+key))
	if err = errors.Join(err, f.rival.observe(host.PID("server"))); err != nil {
		return err
	}
	err = lab.Await(ctx, "konnectivity's server", func(ctx context.Context) (err error) {
		if _, err = f.rival.status.Get(ctx, "/metrics"); err == nil {
			f.rival.empty, err = f.rival.memory(ctx, "", "")
		}
		return err
	})
	if err != nil {
		return err
	}

	pause := time.Second / agentsPerSecond * largeFleet / rivalGroup
	for group := range slices.Chunk(f.rival.nodes, rivalGroup) {
		args := []string{"-server", host.IPv4().String(), "-ca", ca, "-cert", cert, "-key", key, "-pause", pause.String()}
		for _, n := range group {
			args = append(args, n.Address.String())
		}
		if err := rig.Sites.Start(rivalDaemon(group), f.program("bench/konnectivity-fleet"), args...); err != nil {
			return err
		}
	}
	return f.rival.status.AwaitMetric(ctx, "konnectivity_network_proxy_server_grpc_connections", largeFleet)
}

func rivalDaemon(group []fleet.Node) string { return "konnectivity-from-" + group[0].Name }

func (f *fleetRun) stopRival(ctx context.Context) error {
	if f.rival == nil {
		return nil
	}
	err := f.rival.status.Host.Stop(ctx, "server")
	for group := range slices.Chunk(f.rival.nodes, rivalGroup) {
		err = errors.Join(err, f.large.Sites.Stop(ctx, rivalDaemon(group)))
	}
	return errors.Join(err, testbed.Sleep(ctx, time.Second)) // The kernel has 20,000 sockets to clear away.
}
