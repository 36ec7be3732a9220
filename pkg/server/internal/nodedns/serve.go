package nodedns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/pkg/internal/inbound"
)

const (
	maxConnections, maxConnectionsPerSource = 1024, 128

	writeTimeout = 2 * time.Second
	acceptPause  = 50 * time.Millisecond
)

// Serve answers on both sockets until ctx ends, which gives nil, or one of them
// fails. On return they are closed and no goroutine is left. Call it once.
//
// On a wildcard address udp must be a *net.UDPConn, for replies to leave from
// the address that the query was sent to.
func (s *Server) Serve(ctx context.Context, udp net.PacketConn, tcp net.Listener) error {
	defer s.forwarder.running.Wait()
	defer udp.Close()
	defer tcp.Close()

	// Queries that are being answered are finished: a new process may serve the same sockets.
	answering := context.WithoutCancel(ctx)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return run(ctx, &dns.Server{
			PacketConn:     udp,
			UDPSize:        dns.DefaultMsgSize,
			Handler:        s.handler(answering, false),
			DecorateReader: func(r dns.Reader) dns.Reader { return filteredReader{r, s.allows} },
		})
	})
	group.Go(func() error {
		return run(ctx, &dns.Server{
			Listener: inbound.Limited(filteredListener{tcp, s.allows}, maxConnections, maxConnectionsPerSource),
			Handler:  s.handler(answering, true),
		})
	})
	return group.Wait()
}

func run(ctx context.Context, server *dns.Server) error {
	// Shutdown does nothing to a server that has not started.
	server.NotifyStartedFunc = func() { context.AfterFunc(ctx, func() { _ = server.Shutdown() }) }
	if err := server.ActivateAndServe(); err != nil && ctx.Err() == nil {
		return fmt.Errorf("serving DNS: %w", err)
	}
	return nil
}

func (s *Server) handler(ctx context.Context, overTCP bool) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		if err := w.WriteMsg(s.respond(ctx, addressOf(w.RemoteAddr()), query, overTCP)); err != nil && overTCP {
			_ = w.Close()
		}
	}
}

func addressOf(source net.Addr) netip.Addr {
	if ip, ok := source.(interface{ AddrPort() netip.AddrPort }); ok {
		return ip.AddrPort().Addr().Unmap().WithZone("")
	}
	return netip.Addr{}
}

func (s *Server) allows(source net.Addr) bool {
	if address := addressOf(source); address.IsValid() && s.opts.Allow(address) {
		return true
	}
	s.opts.Observe(outcomeDenied)
	return false
}

// filteredReader drops other sources' datagrams before they are parsed, so that
// not even an error goes back to them.
type filteredReader struct {
	dns.Reader
	allows func(net.Addr) bool
}

func (r filteredReader) ReadUDP(conn *net.UDPConn, timeout time.Duration) ([]byte, *dns.SessionUDP, error) {
	for {
		datagram, session, err := r.Reader.ReadUDP(conn, timeout)
		if err != nil || r.allows(session.RemoteAddr()) {
			return datagram, session, err
		}
	}
}

func (r filteredReader) ReadPacketConn(conn net.PacketConn, timeout time.Duration) ([]byte, net.Addr, error) {
	reader, ok := r.Reader.(dns.PacketConnReader)
	if !ok {
		return nil, nil, errors.ErrUnsupported
	}
	for {
		datagram, source, err := reader.ReadPacketConn(conn, timeout)
		if err != nil || r.allows(source) {
			return datagram, source, err
		}
	}
}

// filteredListener closes other sources' connections at once.
type filteredListener struct {
	net.Listener
	allows func(net.Addr) bool
}

func (l filteredListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				time.Sleep(acceptPause) // Out of descriptors, the DNS library would retry in a tight loop.
			}
			return nil, err
		}
		if l.allows(conn.RemoteAddr()) {
			return writeTimeoutConn{conn}, nil
		}
		_ = conn.Close()
	}
}

// writeTimeoutConn limits writes. The DNS library limits only reads.
type writeTimeoutConn struct{ net.Conn }

func (c writeTimeoutConn) NetConn() net.Conn { return c.Conn }

func (c writeTimeoutConn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}
