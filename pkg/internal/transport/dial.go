package transport

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"syscall"
	"time"

	"k8s.io/client-go/rest"

	"culvert.dev/culvert/pkg/internal/inbound"
	"culvert.dev/culvert/pkg/internal/socket"
)

// maxResponseBytes bounds the response header of a proxy or an ingress.
const maxResponseBytes = 64 << 10

// Dialer connects to servers. The zero value uses no proxy.
type Dialer struct {
	// Proxy returns the http:// or https:// proxy for a server, or nil for none.
	// It is always asked about an https:// URL, since a link is always TLS.
	Proxy func(*url.URL) (*url.URL, error)
	// Roots verifies https:// proxies and wss:// front ends. Nil means the
	// system's roots, which SSL_CERT_FILE and SSL_CERT_DIR can replace.
	Roots *x509.CertPool
	// APIServer has the CA and the credentials for addresses that go through the
	// apiserver. Its Host is not used.
	APIServer *rest.Config
	// VerifyAPIServer, unless nil, is a further check of the certificate there.
	VerifyAPIServer func(tls.ConnectionState) error
	// Resolver may be nil if every address is an IP address.
	Resolver *Resolver
	// MTU, unless zero, bounds the packets of both directions.
	MTU int
	// ConnectTimeout, unless zero, bounds TCP's own handshake.
	ConnectTimeout time.Duration
}

// Dial returns a connection on which to start the link's TLS. ctx bounds the
// dial only. TCP keepalive is off, as the link has its own heartbeat. The result
// is a *net.TCPConn, or leads to one through NetConn methods.
func (d *Dialer) Dial(ctx context.Context, address Address) (net.Conn, error) {
	return d.dial(ctx, address, func(conn net.Conn) (net.Conn, error) {
		if address.Scheme == "" {
			return conn, nil
		}
		return d.upgrade(ctx, conn, address)
	})
}

// dial connects to the address's host and port, and lets finish do the rest.
func (d *Dialer) dial(ctx context.Context, address Address, finish func(net.Conn) (net.Conn, error)) (net.Conn, error) {
	proxy, err := d.proxyFor(address)
	if err != nil {
		return nil, err
	}
	host, port, via := address.Host, strconv.Itoa(int(address.Port)), ""
	if proxy != nil {
		host, port = proxy.Hostname(), proxyPort(proxy)
		via = "through proxy " + net.JoinHostPort(host, port) + ": "
	}
	tcp, err := d.connect(ctx, host, port)
	if err != nil {
		return nil, fmt.Errorf("%s%w", via, err)
	}
	socket.UseBBR(tcp)
	conn, err := negotiate(ctx, tcp, func() (conn net.Conn, err error) {
		conn = tcp
		if proxy != nil {
			if conn, err = d.tunnel(ctx, conn, proxy, address); err != nil {
				return nil, err
			}
		}
		return finish(conn)
	})
	if err != nil {
		return nil, fmt.Errorf("%s%w", via, err)
	}
	return conn, nil
}

// connect takes the first of a host's addresses to answer.
func (d *Dialer) connect(ctx context.Context, host, port string) (net.Conn, error) {
	tcp := net.Dialer{KeepAlive: -1, Timeout: d.ConnectTimeout}
	if d.MTU != 0 {
		tcp.Control = func(network, _ string, socket syscall.RawConn) error { return limitSegments(network, socket, d.MTU) }
	}
	if _, err := netip.ParseAddr(host); err == nil {
		return tcp.DialContext(ctx, "tcp", net.JoinHostPort(host, port))
	}
	addresses, err := d.Resolver.resolve(ctx, host)
	if err != nil {
		return nil, err
	}
	winner, failed := Race(ctx, addresses, Every[netip.Addr](HeadStart), func(ctx context.Context, address netip.Addr) (net.Conn, error) {
		return tcp.DialContext(ctx, "tcp", net.JoinHostPort(address.String(), port))
	})
	if winner == nil {
		// The first to fail is often of a family that the node lacks.
		return nil, failed[len(failed)-1].Err
	}
	return winner.Conn, nil
}

// Direct reports whether a connection from Dial is plain TCP to the address
// dialled, with no proxy and no WebSocket.
func Direct(conn net.Conn) bool {
	_, ok := conn.(*net.TCPConn)
	return ok
}

// negotiate runs steps, which read and write socket, until ctx ends. On error
// the socket is closed.
func negotiate(ctx context.Context, socket net.Conn, steps func() (net.Conn, error)) (net.Conn, error) {
	stop := context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })
	conn, err := steps()
	if !stop() {
		if err == nil {
			_ = conn.Close()
			err = ctx.Err()
		} else {
			err = fmt.Errorf("%w (%w)", err, ctx.Err())
		}
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return conn, nil
}

// secure starts the TLS that a proxy or a front end asks for.
func (d *Dialer) secure(ctx context.Context, conn net.Conn, host string) (net.Conn, error) {
	secured := tls.Client(conn, &tls.Config{
		MinVersion: tls.VersionTLS12,
		ServerName: host,
		RootCAs:    d.Roots,
		NextProtos: []string{"http/1.1"},
	})
	if err := secured.HandshakeContext(ctx); err != nil {
		return nil, fmt.Errorf("TLS with %s (for a private CA, set the chart's agent.caConfigMap, or SSL_CERT_FILE): %w", host, err)
	}
	return secured, nil
}

// ask sends a request and reads the response's header. What follows the header
// is left to be read either from the response's body or from after.
func ask(conn net.Conn, request *http.Request) (response *http.Response, after net.Conn, err error) {
	if err := request.Write(conn); err != nil {
		return nil, nil, err
	}
	source := &watchedReader{Reader: io.LimitReader(conn, maxResponseBytes)}
	buffered := bufio.NewReader(source)
	if response, err = http.ReadResponse(buffered, request); err != nil {
		// The parser quotes its input, and a peer may echo our credentials.
		if source.err != nil {
			return nil, nil, fmt.Errorf("no HTTP response: %w", source.err)
		}
		return nil, nil, errors.New("the answer is not HTTP; check the scheme and the port")
	}
	behind, _ := buffered.Peek(buffered.Buffered())
	return response, inbound.Replay(conn, behind), nil
}

// status describes a response without using the peer's words.
func status(response *http.Response) string {
	return fmt.Sprintf("%d %s", response.StatusCode, http.StatusText(response.StatusCode))
}

// watchedReader remembers the last read's error.
type watchedReader struct {
	io.Reader
	err error
}

func (r *watchedReader) Read(p []byte) (n int, err error) {
	n, r.err = r.Reader.Read(p)
	return n, r.err
}
