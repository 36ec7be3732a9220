// Package plain is what the small comparison tunnels share: their flags, mutual
// TLS, an HTTP CONNECT front on a Unix socket, and a copy loop. It is written
// as one would write a relay without tuning it.
package plain

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

// ServerName is the name in the tunnel server's certificate.
const ServerName = "localhost"

// Dial opens a stream to an address on the agent's side.
type Dial func(address string) (net.Conn, error)

// Main runs one side of a tunnel. The server function starts serving agents on
// the listener and returns; the agent function runs until its link fails.
func Main(server func(agents net.Listener) Dial, agent func(address string, config *tls.Config) error) {
	socket := flag.String("socket", "", "run the server, with its CONNECT front at this path; without it, run the agent")
	address := flag.String("address", "", "where the server listens for agents")
	certs := flag.String("certs", "", "directory with ca.crt, tls.crt and tls.key")
	flag.Parse()

	config, err := mutualTLS(*certs)
	if err != nil {
		log.Fatal(err)
	}
	if *socket == "" {
		log.Fatal(agent(*address, config))
	}
	agents, err := tls.Listen("tcp", *address, config)
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(serveConnect(*socket, server(agents)))
}

func mutualTLS(dir string) (*tls.Config, error) {
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"))
	if err != nil {
		return nil, err
	}
	ca, err := os.ReadFile(filepath.Join(dir, "ca.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{pair},
		ServerName:   ServerName,
		RootCAs:      roots,
		ClientCAs:    roots,
		ClientAuth:   tls.RequireAndVerifyClientCert,
	}, nil
}

func serveConnect(socket string, dial Dial) error {
	callers, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	for {
		caller, err := callers.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer caller.Close()
			if err := connect(caller, dial); err != nil {
				log.Print(err)
			}
		}()
	}
}

func connect(caller net.Conn, dial Dial) error {
	// Callers send nothing before the answer, so the reader can be dropped.
	request, err := http.ReadRequest(bufio.NewReader(caller))
	if err != nil {
		return err
	}
	stream, err := dial(request.Host)
	if err != nil {
		_, writeErr := io.WriteString(caller, "HTTP/1.1 502 Bad Gateway\r\n\r\n")
		return errors.Join(err, writeErr)
	}
	defer stream.Close()
	if _, err := io.WriteString(caller, "HTTP/1.1 200 OK\r\n\r\n"); err != nil {
		return err
	}
	relay(caller, stream)
	return nil
}

// Request asks the agent at the other end of stream to dial address, and waits
// until it has. It closes the stream on failure.
func Request(stream net.Conn, address string) (net.Conn, error) {
	_, err := fmt.Fprintln(stream, address)
	if err == nil {
		_, err = io.ReadFull(stream, make([]byte, 1))
	}
	if err != nil {
		return nil, errors.Join(err, stream.Close())
	}
	return stream, nil
}

// Answer serves one Request, and closes the stream. It calls taken once the
// request has arrived, or never will.
func Answer(stream net.Conn, taken func()) {
	defer stream.Close()
	address, err := bufio.NewReaderSize(stream, 64).ReadString('\n')
	taken()
	if err != nil {
		return
	}
	target, err := net.Dial("tcp", strings.TrimSpace(address))
	if err != nil {
		log.Print(err)
		return
	}
	defer target.Close()
	if _, err := stream.Write([]byte{'\n'}); err == nil {
		relay(target, stream)
	}
}

// relay copies both ways until either direction ends.
func relay(a, b net.Conn) {
	ended := make(chan error, 2)
	pump := func(to, from net.Conn) {
		_, err := io.Copy(to, from)
		ended <- err
	}
	go pump(a, b)
	go pump(b, a)
	<-ended
}
