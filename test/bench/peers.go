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
	"strings"
	"time"

	"culvert.dev/culvert/test/bench/internal/plain"
	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/fleet"
	"culvert.dev/culvert/test/lab"
)

const (
	konnectivity = "konnectivity"
	remotedialer = "remotedialer"
	yamux        = "yamux"
	openSSH      = "openssh"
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
		plainPeer(remotedialer, containerRoot()), // Rancher's manifests and images name no user.
		plainPeer(yamux, lab.NonRoot()),
		{openSSH, nil, startOpenSSH},
		plainPeer(floor, lab.NonRoot()),
	}
}

// containerRoot has the capabilities that containerd gives a container by default.
func containerRoot() lab.User {
	return lab.User{Capabilities: strings.Fields(`AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD
		NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT`)}
}

// startKonnectivity keeps the stock settings, but for the log level: at the
// default of 4 it would spend time on logging. Its manifests run the server as
// root, and leave the agent the user of its image.
func startKonnectivity(ctx context.Context, b *bench, t *tunnel, serverFlags []string) error {
	files := func(s side) (ca, cert, key string) {
		return s.in(t.Site, "ca.crt"), s.in(t.Site, "tls.crt"), s.in(t.Site, "tls.key")
	}
	if err := writePeerCertificates(t); err != nil {
		return err
	}
	ca, cert, key := files(serverSide)
	err := t.startServer(ctx, role{user: containerRoot()}, b.program("bench/konnectivity-server"), append([]string{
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
	ca, cert, key = files(agentSide)
	return t.startAgent(role{user: lab.NonRoot()}, b.program("bench/konnectivity-agent"), "--v=0", "--proxy-server-host="+host, "--proxy-server-port="+port,
		"--ca-cert="+ca, "--agent-cert="+cert, "--agent-key="+key)
}

func plainPeer(name string, user lab.User) contender {
	binary := "bench/" + name
	start := func(ctx context.Context, b *bench, t *tunnel, _ []string) error {
		if err := writePeerCertificates(t); err != nil {
			return err
		}
		err := t.startServer(ctx, role{user: user}, b.program(binary), "-certs", serverSide.in(t.Site), "-address", fmt.Sprint(":", linkPort), "-socket", t.socket)
		if err != nil {
			return err
		}
		return t.startAgent(role{user: user}, b.program(binary), "-certs", agentSide.in(t.Site), "-address", t.uplink)
	}
	return contender{name, []program{{binary, "test/bench", "./peers/" + name}}, start}
}

// writePeerCertificates writes ca.crt, tls.crt and tls.key into each side's
// folder: one self-signed certificate that serves both ends of a peer's link.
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
		text := pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data})
		return errors.Join(os.WriteFile(serverSide.in(t.Site, name), text, 0o600), os.WriteFile(agentSide.in(t.Site, name), text, 0o600))
	}
	return errors.Join(write("ca.crt", "CERTIFICATE", cert), write("tls.crt", "CERTIFICATE", cert), write("tls.key", "PRIVATE KEY", keyBytes))
}
