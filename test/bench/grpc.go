package main

import (
	"context"
	"net"
	"slices"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/klog/v2"
	"sigs.k8s.io/apiserver-network-proxy/konnectivity-client/pkg/client"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// measureGRPC is one stream's speed with the apiserver's gRPC client in front.
func measureGRPC(ctx context.Context, b *bench) ([]*report.Row, error) {
	klog.SetLogger(logr.Discard()) // The client logs an error for each call that we cancel.

	var tunnels lineup
	defer func() { tunnels.close() }()
	for _, c := range b.contenders {
		if c.name != report.Subject && c.name != konnectivity {
			continue
		}
		t, err := b.start(ctx, behindGRPC(c), testbed.Path{})
		if err != nil {
			return nil, err
		}
		tunnels = append(tunnels, t)
	}

	var rows []*report.Row
	for _, d := range directions() {
		row := report.NewRow("One stream "+string(d)+", through the gRPC door", "MB/s", report.AtLeast(1.5, konnectivity))
		rows = append(rows, row)
		err := tunnels.inTurn(b.fewRounds(), func(t *tunnel) error {
			rate, _, err := b.saturate(ctx, t, d, 1)
			row.Add(t.name, rate/1e6)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return rows, nil
}

// behindGRPC makes a contender serve gRPC on its socket instead of CONNECT.
func behindGRPC(c contender) contender {
	start := c.start
	c.start = func(ctx context.Context, b *bench, t *tunnel, serverFlags []string) error {
		t.dial = dialGRPC
		front := []string{"--mode=grpc"}
		if c.name == report.Subject {
			front = []string{"--connect-socket=", "--grpc-socket=" + t.socket}
		}
		return start(ctx, b, t, slices.Concat(serverFlags, front))
	}
	return c
}

// dialGRPC does as the apiserver does: one gRPC connection for each dial.
func dialGRPC(ctx context.Context, socket, target string) (net.Conn, error) {
	lifetime, end := context.WithCancel(context.WithoutCancel(ctx))
	tunnel, err := client.CreateSingleUseGrpcTunnelWithContext(ctx, lifetime, "unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	var conn net.Conn
	if err == nil {
		conn, err = tunnel.DialContext(ctx, "tcp", target)
	}
	if err != nil {
		end()
		return nil, err
	}
	return grpcConn{conn, end}, nil
}

type grpcConn struct {
	net.Conn
	end context.CancelFunc
}

// Close cancels the call. The client's own Close would wait 10 s for an answer
// that is queued behind data nobody reads any more.
func (c grpcConn) Close() error {
	c.end()
	return nil
}
