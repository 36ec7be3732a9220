package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"culvert.dev/culvert/pkg/internal/handover"
	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/pkg/server/internal/dnat"
)

// sockets is all that the server opens before it changes anything, so that a
// port in use is a plain error at start.
type sockets struct {
	process *handover.Process // holds the listeners
	// listening is unset while another server has the ports.
	listening bool

	tcp      map[*port]net.Listener
	dns      net.PacketConn // nil without --dns
	egress   egressSockets
	stockTLS *tls.Config // nil without --konnectivity-tls-dir
	audit    io.Writer   // nil without --audit-log
	opened   []io.Closer
}

// open returns the sockets even on error, for the caller to close.
func (o *options) open(ctx context.Context, process *handover.Process) (s *sockets, err error) {
	s = &sockets{process: process, tcp: map[*port]net.Listener{}}
	if s.process.Claim() {
		if err := s.listenFirst(ctx, o); err != nil {
			return s, err
		}
	}
	if o.serves(&o.konnectivity) {
		if s.stockTLS, err = tlsDir(o.stock.tlsDir).server(); err != nil {
			return s, inFlag("konnectivity-tls-dir", err)
		}
	}
	if o.serves(&o.connect) {
		if s.egress.tls, err = tlsDir(o.egress.tlsDir).mutual(o.egress.clients); err != nil {
			return s, inFlag("connect-tls-dir", err)
		}
	}
	return s, inFlag("audit-log", s.openAudit(o.auditLog))
}

// listenFirst takes it for no error that a server has the ports. One that is ending may have them and no longer answer.
func (s *sockets) listenFirst(ctx context.Context, o *options) error {
	err := s.listen(ctx, o)
	if errors.Is(err, syscall.EADDRINUSE) && o.serverRunsHere(ctx) {
		return nil
	}
	for began := time.Now(); errors.Is(err, syscall.EADDRINUSE) && time.Since(began) < endingPatience; err = s.listen(ctx, o) {
		time.Sleep(portsPeriod)
	}
	return err
}

// listen opens or inherits each listener. After a failure it can be called again.
func (s *sockets) listen(ctx context.Context, o *options) (err error) {
	for _, p := range o.ports() {
		if !o.serves(p) {
			continue
		}
		if s.tcp[p], err = s.listenOn(ctx, o, p); err != nil {
			return inFlag(p.flag(), err)
		}
	}
	if address := hostPort(o.bindAddress, o.dns.number); o.serveDNS {
		s.dns, err = s.process.ListenPacket(ctx, "udp "+address, func() (net.PacketConn, error) {
			return new(net.ListenConfig).ListenPacket(ctx, "udp", address)
		})
		if err != nil {
			return inFlag(o.dns.flag(), err)
		}
	}
	if s.egress.connect, err = s.listenUnix(ctx, "connect-socket", o.egress.connectSocket); err != nil {
		return err
	}
	s.egress.grpc, err = s.listenUnix(ctx, "grpc-socket", o.egress.grpcSocket)
	s.listening = err == nil
	return err
}

func (s *sockets) openAudit(path string) error {
	switch path {
	case "":
	case "-":
		s.audit = os.Stdout
	default:
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		s.audit, s.opened = file, append(s.opened, file)
	}
	return nil
}

func (s *sockets) close() {
	s.process.Close()
	for _, c := range s.opened {
		_ = c.Close()
	}
}

func (s *sockets) listenOn(ctx context.Context, o *options, p *port) (net.Listener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // Its sockets lack options that the doors and the link rely on.
	host := cmp.Or(p.host, o.bindAddress)
	if !slices.Contains([]*port{&o.link, &o.konnectivity, &o.metrics, &o.dns, &o.http}, p) {
		config.Control = socket.Remote.Control // Its connections are joined, which widens the busy ones.
	}
	switch p {
	case &o.address:
		host = "" // The kernel redirects to the address of whichever interface was used.
	case &o.podsPort:
		host, config.Control = "", dnat.Transparent(config.Control)
	}
	address := hostPort(host, p.number)
	return s.process.Listen(ctx, p.name+" "+address, func() (net.Listener, error) { return config.Listen(ctx, "tcp", address) })
}

func hostPort(host string, number uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(number)))
}

// listenUnix returns nil for an empty path.
func (s *sockets) listenUnix(ctx context.Context, flag, path string) (net.Listener, error) {
	if path == "" {
		return nil, nil
	}
	listener, err := s.process.Listen(ctx, flag+" "+path, func() (net.Listener, error) { return replaceUnix(ctx, path) })
	return listener, inFlag(flag, err)
}

// replaceUnix replaces a socket that a killed server left, and nothing else.
func replaceUnix(ctx context.Context, path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if conn, err := new(net.Dialer).DialContext(ctx, "unix", path); err == nil {
			return nil, errors.Join(fmt.Errorf("another program listens on %s: %w", path, syscall.EADDRINUSE), conn.Close())
		}
		_ = os.Remove(path)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}
