// Command remotedialer is a tunnel on Rancher's remotedialer with its default
// settings.
package main

import (
	"context"
	"crypto/tls"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/gorilla/websocket"
	"github.com/rancher/remotedialer"

	"culvert.dev/culvert/test/bench/internal/plain"
)

const agentName = "edge"

func main() { plain.Main(server, agent) }

func server(agents net.Listener) plain.Dial {
	// The listener has checked the agent's certificate.
	admit := func(*http.Request) (string, bool, error) { return agentName, true, nil }
	tunnel := remotedialer.New(admit, remotedialer.DefaultErrorWriter)
	go func() {
		log.Fatal((&http.Server{Handler: tunnel, ReadHeaderTimeout: 10 * time.Second}).Serve(agents))
	}()
	return func(address string) (net.Conn, error) {
		return tunnel.Dialer(agentName)(context.Background(), "tcp", address)
	}
}

func agent(address string, config *tls.Config) error {
	allow := func(string, string) bool { return true }
	dialer := &websocket.Dialer{TLSClientConfig: config}
	return remotedialer.ConnectToProxy(context.Background(), "wss://"+address, nil, allow, dialer, nil)
}
