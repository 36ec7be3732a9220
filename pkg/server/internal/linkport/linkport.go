// Package linkport serves the port that agents and replicas dial. It finds out
// who is calling, within limits that a storm cannot use to starve open streams,
// and hands the connection to the registry of links.
package linkport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"time"

	"golang.org/x/time/rate"

	"culvert.dev/culvert/pkg/internal/inbound"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/pkg/internal/transport"
	"culvert.dev/culvert/pkg/server/internal/hub"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/pkg/server/internal/report"
)

// maxSchedulingDelay leaves a handshake, which queues several times, time to finish.
const maxSchedulingDelay = 500 * time.Millisecond

// Port serves the link port. Set every field, but Enroller only if members may join.
type Port struct {
	Credentials pki.Credentials
	Links       *links.Registry
	Enroller    *hub.Enroller

	Gate             *inbound.Gate
	Handshakes       *rate.Limiter
	HandshakeTimeout time.Duration
	MaxHeaderBytes   int
	Reporter         *report.Reporter
	// BBR says that the kernel has it. If not, it would run modprobe for each caller.
	BBR bool
}

// Serve accepts connections until ctx ends.
func (p *Port) Serve(ctx context.Context, listener net.Listener) error {
	config := pki.ServerTLS(p.Credentials)
	return inbound.Serve(ctx, listener, func(ctx context.Context, conn net.Conn) { p.handle(ctx, conn, config) })
}

// handle returns after the handshake, so an idle link does not keep its stack.
func (p *Port) handle(ctx context.Context, accepted net.Conn, config *tls.Config) {
	source := inbound.Source(accepted).Addr()
	leave, err := p.Gate.Enter(source)
	if err != nil {
		socket.Reset(accepted)
		p.Reporter.Stranger("limit", source, err)
		return
	}
	defer leave()
	if tcp, ok := accepted.(*net.TCPConn); ok {
		_ = tcp.SetKeepAlive(false) // Heartbeats are the only idle traffic.
	}
	if p.BBR {
		socket.UseBBR(accepted)
	}
	limited, cancel := context.WithTimeout(ctx, p.HandshakeTimeout)
	defer cancel()

	conn, owner, err := p.peek(limited, accepted)
	if err != nil {
		p.reportFailure(limited, source, err)
		return
	}
	if err := p.awaitTurn(limited); err != nil {
		socket.Reset(accepted)
		_ = conn.Close()
		p.Reporter.Stranger("limit", source, err)
		return
	}
	if owner == pki.EnrolLabel && p.Enroller != nil {
		finish, err := p.Enroller.Receive(limited, conn)
		if err != nil {
			p.Reporter.Stranger("enrolment_refused", source, err)
			return
		}
		leave() // Each member has a limit of its own.
		finish(ctx)
		return
	}
	if relay := p.Links.Relay(limited, owner); relay != nil {
		leave() // The owner limits the handshake.
		relay(ctx, conn)
		return
	}

	trust := p.Credentials.Trust()
	secured := tls.Server(link.Wire(conn), config)
	identity, err := identify(limited, secured)
	if err != nil {
		_ = conn.Close()
		p.reportFailure(limited, source, err)
		return
	}
	p.Links.Accept(limited, secured, identity, owner, trust)
}

// reportFailure tells a caller that ran into a limit from one that is merely wrong.
func (p *Port) reportFailure(limited context.Context, source netip.Addr, err error) {
	switch {
	case errors.Is(err, transport.ErrProbe):
	case errors.Is(err, inbound.ErrTooLarge):
		p.Reporter.Stranger("limit", source, fmt.Errorf("a TLS hello that is too large, or an HTTP header over %d bytes (--max-header-bytes)", p.MaxHeaderBytes))
	case errors.Is(limited.Err(), context.DeadlineExceeded):
		p.Reporter.Stranger("limit", source, fmt.Errorf("no handshake within %s (--handshake-timeout)", p.HandshakeTimeout))
	default:
		p.Reporter.Stranger("bad_handshake", source, err)
	}
}

// peek returns a connection that is still at the start of TLS, and the replica
// that its hello names. On error the socket is closed.
func (p *Port) peek(ctx context.Context, accepted net.Conn) (net.Conn, string, error) {
	conn, err := transport.Unwrap(ctx, accepted, p.MaxHeaderBytes)
	if err != nil {
		return nil, "", err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	hello, read, err := inbound.ReadHello(conn)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, "", err
	}
	return inbound.Replay(conn, read), pki.Owner(hello.ServerName, hello.Protocols), nil
}

// awaitTurn refuses at once a caller whose turn would come too late to use.
func (p *Port) awaitTurn(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, p.HandshakeTimeout/4)
	defer cancel()
	if p.Handshakes.Wait(ctx) != nil {
		return fmt.Errorf("over %.0f handshakes a second (--max-handshake-rate); agents retry by themselves", p.Handshakes.Limit())
	}
	// A host with less to give than that rate would start every handshake and
	// finish none in time. The queue for a processor shows when to start fewer.
	queued := time.Now()
	runtime.Gosched()
	if time.Since(queued) > maxSchedulingDelay {
		return errors.New("the server is short of processor time; agents retry by themselves")
	}
	return nil
}

func identify(ctx context.Context, conn *tls.Conn) (pki.Identity, error) {
	if err := conn.HandshakeContext(ctx); err != nil {
		return pki.Identity{}, fmt.Errorf("TLS handshake: %w", err)
	}
	return pki.Peer(conn.ConnectionState())
}
