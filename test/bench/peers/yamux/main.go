// Command yamux is a tunnel on libp2p's yamux with its default settings.
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"log"
	"net"
	"sync/atomic"

	"github.com/libp2p/go-yamux/v5"

	"culvert.dev/culvert/test/bench/internal/plain"
)

func main() { plain.Main(server, agent) }

func server(agents net.Listener) plain.Dial {
	var latest atomic.Pointer[yamux.Session]
	go func() {
		for {
			conn, err := agents.Accept()
			if err != nil {
				log.Fatal(err)
			}
			session, err := yamux.Server(conn, nil, nil)
			if err != nil {
				log.Fatal(err)
			}
			latest.Store(session)
		}
	}()
	return func(address string) (net.Conn, error) {
		session := latest.Load()
		if session == nil {
			return nil, errors.New("no agent")
		}
		stream, err := session.Open(context.Background())
		if err != nil {
			return nil, err
		}
		return plain.Request(stream, address)
	}
}

func agent(address string, config *tls.Config) error {
	conn, err := tls.Dial("tcp", address, config)
	if err != nil {
		return err
	}
	session, err := yamux.Client(conn, nil, nil)
	if err != nil {
		return err
	}
	for {
		stream, err := session.Accept()
		if err != nil {
			return err
		}
		go plain.Answer(stream, func() {})
	}
}
