package uplink

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/coder/websocket"

	"culvert.dev/culvert/pkg/internal/inbound"
)

// After an answer, the rest of the request is read within these bounds.
const (
	drainTimeout  = time.Second
	maxDrainBytes = 256 << 10
)

const wrongPort = "This is Culvert's link port. It takes TLS from agents, directly or inside a WebSocket.\n" +
	"Behind an ingress, pass the Upgrade and Connection headers on, over HTTP/1.1.\n"

// ErrProbe means that the peer only checked that the port is alive: it asked for
// /healthz, or left without a word. That is not worth a log line.
var ErrProbe = errors.New("the connection was a health check")

// Unwrap is the server's side of Dial: it returns the connection on which the
// link's TLS starts. That is conn itself with its first byte put back, or the
// payload of a WebSocket on any path. Other HTTP requests are answered here.
// ctx bounds the call only. On error conn is closed.
func Unwrap(ctx context.Context, conn net.Conn, maxHeaderBytes int) (net.Conn, error) {
	return negotiate(ctx, conn, func() (net.Conn, error) {
		first := make([]byte, 1)
		if _, err := io.ReadFull(conn, first); err != nil {
			if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
				return nil, fmt.Errorf("waiting for the first byte: %w", err)
			}
			return nil, fmt.Errorf("%w: %w", ErrProbe, err)
		}
		whole := inbound.Replay(conn, first)
		if first[0] == inbound.TLSHandshake {
			return whole, nil
		}
		head, err := inbound.ReadHead(whole, maxHeaderBytes)
		if errors.Is(err, inbound.ErrTooLarge) {
			answer(conn, http.StatusRequestHeaderFieldsTooLarge, "The request's header is too large.\n")
		}
		if err != nil {
			return nil, err
		}
		return serveHTTP(inbound.Replay(conn, head.Behind), head.Request)
	})
}

func serveHTTP(conn net.Conn, request *http.Request) (net.Conn, error) {
	if request.Header.Get("Upgrade") == "" && request.URL.Path == "/healthz" {
		switch request.Method {
		case http.MethodGet:
			answer(conn, http.StatusOK, "ok\n")
			return nil, ErrProbe
		case http.MethodHead:
			answer(conn, http.StatusOK, "")
			return nil, ErrProbe
		}
	}
	ws, err := websocket.Accept(&upgradeWriter{conn: conn, header: http.Header{}}, request,
		&websocket.AcceptOptions{CompressionMode: websocket.CompressionDisabled})
	if err != nil {
		answer(conn, http.StatusBadRequest, wrongPort)
		return nil, errors.New("an HTTP request that is no valid WebSocket upgrade; an ingress must pass the Upgrade and Connection headers on")
	}
	return newPayload(ws, conn), nil
}

// answer writes a last response, then reads on until the peer closes: closing a
// socket with unread bytes sends a reset, which can destroy the answer.
func answer(conn net.Conn, status int, body string) {
	_ = conn.SetDeadline(time.Now().Add(drainTimeout))
	_, _ = fmt.Fprintf(conn, "HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
		status, http.StatusText(status), len(body), body)
	_ = inbound.CloseWrite(conn)
	_, _ = io.CopyN(io.Discard, conn, maxDrainBytes)
}

// upgradeWriter is as much of an HTTP server as the WebSocket library needs. It
// sends the 101 when the connection is taken over, and drops any other response.
type upgradeWriter struct {
	conn   net.Conn
	header http.Header
}

func (w *upgradeWriter) Header() http.Header         { return w.header }
func (w *upgradeWriter) WriteHeader(int)             {}
func (w *upgradeWriter) Write(p []byte) (int, error) { return len(p), nil }

func (w *upgradeWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	response := bytes.NewBufferString("HTTP/1.1 101 Switching Protocols\r\n")
	_ = w.header.Write(response)
	response.WriteString("\r\n")
	if _, err := response.WriteTo(w.conn); err != nil {
		return nil, nil, err
	}
	return w.conn, bufio.NewReadWriter(bufio.NewReader(w.conn), bufio.NewWriter(w.conn)), nil
}
