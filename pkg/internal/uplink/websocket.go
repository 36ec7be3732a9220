package uplink

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"

	"github.com/coder/websocket"

	"culvert.dev/culvert/pkg/internal/inbound"
)

// upgrade opens a WebSocket on conn, which leads to address.
func (d *Dialer) upgrade(ctx context.Context, conn net.Conn, address Address) (_ net.Conn, err error) {
	if address.Scheme == schemeWSS {
		if conn, err = d.secure(ctx, conn, address.Host); err != nil {
			return nil, err
		}
	}
	ws, _, err := websocket.Dial(ctx, address.String(), &websocket.DialOptions{ // The response's body is the connection.
		HTTPClient:      &http.Client{Transport: upgrader{conn}},
		Host:            hostHeader(address),
		CompressionMode: websocket.CompressionDisabled, // The payload is ciphertext.
	})
	if refused, ok := errors.AsType[*upgradeError](err); ok {
		return nil, refused
	}
	if err != nil {
		return nil, err
	}
	return newPayload(ws, conn), nil
}

// hostHeader leaves out the scheme's own port, as some ingresses match Host whole.
func hostHeader(a Address) string {
	host := a.hostPort()
	switch {
	case a.Scheme == schemeWS && a.Port == 80:
		return host[:len(host)-len(":80")]
	case a.Scheme == schemeWSS && a.Port == 443:
		return host[:len(host)-len(":443")]
	}
	return host
}

// upgrader makes the WebSocket library's one request on a connection of ours.
type upgrader struct{ conn net.Conn }

func (u upgrader) RoundTrip(request *http.Request) (*http.Response, error) {
	response, rest, err := ask(u.conn, request)
	if err != nil {
		return nil, &upgradeError{err}
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		return nil, &upgradeError{fmt.Errorf("answered with %s; check that the ingress sends this host and path "+
			"to the server's link port, and passes the Upgrade and Connection headers on", status(response))}
	}
	response.Body = rest
	return response, nil
}

// upgradeError can be picked out of the library's layers of wrapping.
type upgradeError struct{ cause error }

func (e *upgradeError) Error() string { return "WebSocket upgrade: " + e.cause.Error() }
func (e *upgradeError) Unwrap() error { return e.cause }

// payload is the byte stream inside a WebSocket.
//
// Addresses and deadlines are the carrier's. A deadline can strike in the middle
// of a frame, so after a timeout that direction stays failed.
type payload struct {
	net.Conn // the carrier
	ws       *websocket.Conn
	messages io.ReadWriter

	reads, writes direction
}

func newPayload(ws *websocket.Conn, carrier net.Conn) *payload {
	// NetConn also lifts the library's limit on a message's size. It streams
	// messages, so a large one takes no memory.
	return &payload{Conn: carrier, ws: ws, messages: websocket.NetConn(context.Background(), ws, websocket.MessageBinary)}
}

func (p *payload) Read(b []byte) (int, error)  { return p.reads.do(p.messages.Read, b) }
func (p *payload) Write(b []byte) (int, error) { return p.writes.do(p.messages.Write, b) }

// NetConn returns the carrier, on the way to the TCP socket.
func (p *payload) NetConn() net.Conn { return p.Conn }

// Close skips the closing handshakes of the WebSocket and of the carrier's TLS,
// which wait on a dead peer. The link has said its own goodbye by then.
func (p *payload) Close() error {
	err := inbound.Socket(p.Conn).Close()
	_ = p.ws.CloseNow()
	return err
}

// direction keeps the first error of reading or of writing.
type direction struct {
	mu  sync.Mutex
	err error
}

func (d *direction) do(transfer func([]byte) (int, error), b []byte) (n int, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.err != nil || len(b) == 0 {
		return 0, d.err
	}
	n, d.err = transfer(b)
	// Callers compare these two with == or assert net.Error, so unwrap them.
	if errors.Is(d.err, io.EOF) {
		d.err = io.EOF
	} else if errors.Is(d.err, os.ErrDeadlineExceeded) {
		d.err = os.ErrDeadlineExceeded
	}
	return n, d.err
}
