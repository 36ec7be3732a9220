package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"culvert.dev/culvert/test/bench/internal/testbed"
	"culvert.dev/culvert/test/fleet"
	"culvert.dev/culvert/test/lab"
)

// startRival gives konnectivity the large fleet's nodes.
func (f *fleetRun) startRival(ctx context.Context) error {
	const adminPort = 8095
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
	err = errors.Join(pair.Save(host.Path("tls")), host.Start("server", "env", append([]string{"-i"}, containerRoot().Command(f.program("bench/konnectivity-server"),
		"--v=0", "--mode=http-connect", "--uds-name="+f.rival.socket, "--server-port=0", "--proxy-strategies=destHost", "--enable-profiling",
		"--cluster-ca-cert="+ca, "--cluster-cert="+cert, "--cluster-key="+key)...)...))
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

	args := []string{"-server", host.IPv4().String(), "-ca", ca, "-cert", cert, "-key", key, "-rate", fmt.Sprint(fleet.StartRate)}
	for _, n := range f.rival.nodes {
		args = append(args, n.Address.String())
	}
	if err := rig.Sites.Start(konnectivity, f.program("bench/konnectivity-fleet"), args...); err != nil {
		return err
	}
	return f.rival.status.AwaitMetric(ctx, "konnectivity_network_proxy_server_grpc_connections", largeFleet)
}

func (f *fleetRun) stopRival(ctx context.Context) error {
	if f.rival == nil {
		return nil
	}
	return errors.Join(f.large.Sites.Stop(ctx, konnectivity), f.rival.status.Host.Stop(ctx, "server"),
		testbed.Sleep(ctx, time.Second)) // The kernel has 20,000 sockets to clear away.
}
