package server

import (
	"context"
	"crypto/tls"
	"net"
	"net/netip"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/pkg/internal/refusal"
	"culvert.dev/culvert/pkg/server/internal/door"
	"culvert.dev/culvert/pkg/server/internal/konnectivity"
)

// egressOptions configure the doors for an apiserver's egress selector.
type egressOptions struct {
	connectSocket, grpcSocket string
	tlsDir                    string
	clients                   []string
}

func (e *egressOptions) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&e.connectSocket, "connect-socket", "", "a Unix socket for the egress selector's HTTPConnect protocol")
	flags.StringVar(&e.grpcSocket, "grpc-socket", "", "a Unix socket for the egress selector's GRPC protocol")
	flags.StringVar(&e.tlsDir, "connect-tls-dir", "", "a directory with tls.crt, tls.key and the clients' ca.crt; turns --connect-port on")
	flags.StringSliceVar(&e.clients, "connect-clients", []string{"kube-apiserver-kubelet-client"}, "the common names of the client certificates that --connect-port serves")
}

// egressSockets are nil where their flags are unset.
type egressSockets struct {
	connect, grpc net.Listener
	tls           *tls.Config
}

func (s *server) serveEgress(ctx context.Context, tasks *errgroup.Group, doors *door.Doors) {
	opened := s.sockets.egress
	if opened.connect != nil {
		tasks.Go(func() error { return doors.ServeConnect(ctx, opened.connect) })
	}
	if opened.tls != nil {
		tasks.Go(func() error { return doors.ServeConnect(ctx, tls.NewListener(s.fenced(&s.connect), opened.tls)) })
	}
	if opened.grpc != nil {
		grpc := &konnectivity.Door{
			Opener:           s.proxy,
			Budget:           s.budget,
			HandshakeTimeout: s.handshakeTimeout,
			Rejected:         func(why *refusal.Error) { s.rejected(door.GRPC, netip.AddrPort{}, why) },
		}
		tasks.Go(func() error { return grpc.Serve(ctx, opened.grpc) })
	}
}
