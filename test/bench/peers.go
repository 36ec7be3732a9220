package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"culvert.dev/culvert/test/bench/internal/plain"
	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/fleet"
)

const (
	konnectivity = "konnectivity"
	remotedialer = "remotedialer"
	yamux        = "yamux"
	floor        = "floor"
)

// A contender is a tunnel to be measured.
type contender struct {
	name     string
	programs []program
	// start runs the server and the agent on the tunnel's site. The server
	// listens at t.socket and on linkPort; the agent dials t.uplink.
	start func(ctx context.Context, b *bench, t *tunnel, serverFlags []string) error
}

func (c contender) String() string { return c.name }

// A program is built as bin/name from pkg, in the module at that directory.
type program struct{ name, module, pkg string }

func contenders() []contender {
	return []contender{
		{report.Subject, []program{
			{"culvert-server", ".", "./cmd/culvert-server"},
			{"culvert-agent", ".", "./cmd/culvert-agent"},
			{fleet.Simulator, ".", fleet.SimulatorPackage},
		}, startCulvert},
		{konnectivity, []program{
			{"bench/konnectivity-server", "test/bench", "sigs.k8s.io/apiserver-network-proxy/cmd/server"},
			{"bench/konnectivity-agent", "test/bench", "sigs.k8s.io/apiserver-network-proxy/cmd/agent"},
			{"bench/konnectivity-fleet", "test/bench", "./peers/konnectivityfleet"},
		}, startKonnectivity},
		plainPeer(remotedialer),
		plainPeer(yamux),
		plainPeer(floor),
	}
}

// startKonnectivity keeps the stock settings, but for the log level: at the
// default of 4 it would spend time on logging.
func startKonnectivity(ctx context.Context, b *bench, t *tunnel, serverFlags []string) error {
	ca, cert, key := filepath.Join(t.Dir, "ca.crt"), filepath.Join(t.Dir, "tls.crt"), filepath.Join(t.Dir, "tls.key")
	if err := writePeerCertificates(t); err != nil {
		return err
	}
	err := t.startServer(ctx, b.program("bench/konnectivity-server"), append([]string{
		"--v=0", "--mode=http-connect", "--uds-name=" + t.socket, "--server-port=0", fmt.Sprint("--agent-port=", linkPort),
		"--cluster-ca-cert=" + ca, "--cluster-cert=" + cert, "--cluster-key=" + key,
	}, serverFlags...)...)
	if err != nil {
		return err
	}
	host, port, err := net.SplitHostPort(t.uplink)
	if err != nil {
		return err
	}
	return t.startAgent(b.program("bench/konnectivity-agent"), "--v=0", "--proxy-server-host="+host, "--proxy-server-port="+port,
		"--ca-cert="+ca, "--agent-cert="+cert, "--agent-key="+key)
}

func plainPeer(name string) contender {
	binary := "bench/" + name
	start := func(ctx context.Context, b *bench, t *tunnel, _ []string) error {
		if err := writePeerCertificates(t); err != nil {
			return err
		}
		err := t.startServer(ctx, b.program(binary), "-certs", t.Dir, "-address", fmt.Sprint(":", linkPort), "-socket", t.socket)
		if err != nil {
			return err
		}
		return t.startAgent(b.program(binary), "-certs", t.Dir, "-address", t.uplink)
	}
	return contender{name, []program{{binary, "test/bench", "./peers/" + name}}, start}
}

// writePeerCertificates writes ca.crt, tls.crt and tls.key into the site's
// directory: one self-signed certificate that serves both ends of a peer's link.
func writePeerCertificates(t *tunnel) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "bench"},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(24 * time.Hour),
		DNSNames:    []string{plain.ServerName},
		IPAddresses: []net.IP{t.CloudIP.AsSlice(), t.EdgeIP.AsSlice()},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	keyBytes, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	write := func(name, kind string, data []byte) error {
		return os.WriteFile(filepath.Join(t.Dir, name), pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}), 0o600)
	}
	return errors.Join(write("ca.crt", "CERTIFICATE", cert), write("tls.crt", "CERTIFICATE", cert), write("tls.key", "PRIVATE KEY", keyBytes))
}
