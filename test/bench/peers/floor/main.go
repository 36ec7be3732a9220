// Command floor is a tunnel with no multiplexing: each stream has a TLS
// connection of its own, which the agent dialled ahead of time.
package main

import (
	"crypto/tls"
	"errors"
	"log"
	"net"
	"time"

	"culvert.dev/culvert/test/bench/internal/plain"
)

const spareConnections = 4

func main() { plain.Main(server, agent) }

func server(agents net.Listener) plain.Dial {
	spare := make(chan net.Conn, spareConnections)
	go func() {
		for {
			conn, err := agents.Accept()
			if err != nil {
				log.Fatal(err)
			}
			go func() {
				if err := conn.(*tls.Conn).Handshake(); err != nil {
					log.Print(errors.Join(err, conn.Close()))
					return
				}
				spare <- conn
			}()
		}
	}()
	return func(address string) (net.Conn, error) {
		select {
		case conn := <-spare:
			return plain.Request(conn, address)
		case <-time.After(5 * time.Second):
			return nil, errors.New("no agent")
		}
	}
}

func agent(address string, config *tls.Config) error {
	failed := make(chan error, spareConnections)
	for range spareConnections {
		go func() {
			for {
				conn, err := tls.Dial("tcp", address, config)
				if err != nil {
					failed <- err
					return
				}
				taken := make(chan struct{})
				go plain.Answer(conn, func() { close(taken) })
				<-taken
			}
		}()
	}
	return <-failed
}
