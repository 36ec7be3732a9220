package server

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/labels"

	"culvert.dev/culvert/pkg/internal/daemon"
	"culvert.dev/culvert/pkg/internal/dnat"
	"culvert.dev/culvert/pkg/internal/tether"
	"culvert.dev/culvert/pkg/internal/uplink"
	"culvert.dev/culvert/pkg/server/internal/namedoors"
	"culvert.dev/culvert/pkg/server/internal/sources"
)

// port is one listening port. Its name is in its flags, metrics and log lines.
type port struct {
	name    string
	purpose string
	number  uint16
	allowed *daemon.List[netip.Prefix] // nil if every source is served
}

func (p *port) flag() string { return p.name + "-port" }

type options struct {
	kubeconfig    string
	namespace     string
	nodeName      string
	daemonSet     string
	stateDir      string
	hostAddresses *daemon.List[netip.Addr]
	edgeSelector  string

	bindAddress                             string
	link, address, name, http, metrics, dns port
	firstTLSPort                            uint16
	allowed                                 *daemon.List[netip.Prefix]
	connectSocket                           string
	serverAddresses                         *daemon.List[uplink.Address]
	kubeletPort                             uint16
	portsDir                                string

	intercept    bool
	backend      string
	resyncPeriod time.Duration

	serveDNS      bool
	dnsAnswer     *daemon.List[netip.Addr]
	dnsUpstreams  *daemon.List[netip.AddrPort]
	clusterDomain string

	lifetime                    time.Duration
	approval                    string
	caSecret                    string
	ownCA                       bool
	revoked                     *daemon.List[string]
	agentAccount, serverAccount string

	handshakeTimeout                time.Duration
	maxHandshakeRate                int
	maxPending, maxPendingPerSource int
	maxStreamsPerLink               int
	maxHeaderBytes                  int
	maxCSRsPerNode                  int
	bufferBudget                    daemon.Size

	auditLog      string
	shutdownGrace time.Duration
	profiling     bool
}

func newOptions() *options {
	ranges := func() *daemon.List[netip.Prefix] { return daemon.NewList("CIDRs", sources.ParseRange) }
	return &options{
		link:            port{"link", "agents and other replicas", tether.DefaultPort, nil},
		address:         port{"address", "connections caught by address", 10290, ranges()},
		name:            port{"name", "kubelet connections by name", 10263, ranges()},
		http:            port{"http", "plain HTTP by name", 10264, ranges()},
		metrics:         port{"metrics", "/metrics, /links, /healthz and /readyz", 10265, ranges()},
		dns:             port{"dns", "DNS, over UDP and TCP", 10253, ranges()},
		allowed:         ranges(),
		hostAddresses:   daemon.NewAddresses(),
		dnsAnswer:       daemon.NewAddresses(),
		dnsUpstreams:    daemon.NewList("addresses", parseUpstream),
		serverAddresses: daemon.NewList("addresses", tether.ParseAddress),
		revoked:         daemon.NewList("names", func(name string) (string, error) { return strings.ToLower(name), nil }),
		bufferBudget:    256 << 20,
	}
}

func (o *options) ports() []*port {
	return []*port{&o.link, &o.address, &o.name, &o.http, &o.metrics, &o.dns}
}

func (o *options) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "credentials to use outside a pod")
	flags.StringVar(&o.namespace, "namespace", "culvert-system", "the namespace that Culvert is installed in")
	flags.StringVar(&o.nodeName, "node-name", "", "the name of the node that this replica runs on (required)")
	flags.StringVar(&o.daemonSet, "daemonset", "culvert-server", "the DaemonSet to ask, when stopping, whether a successor will take over the rules")
	flags.StringVar(&o.stateDir, "state-dir", "/var/lib/culvert", "where to keep the key and the certificate")
	flags.Var(o.hostAddresses, "host-addresses", "addresses that are this replica's own, beside those of its interfaces")
	flags.StringVar(&o.edgeSelector, "edge-selector", "openyurt.io/is-edge-worker=true", "the label selector that edge nodes match")

	flags.StringVar(&o.bindAddress, "bind-address", "", "the IP address to listen on (default: all; connections caught by address are always taken on all)")
	flags.Var(o.allowed, "allowed-sources", "sources to serve, beside the replicas' hosts (default: private ranges)")
	for _, p := range o.ports() {
		flags.Uint16Var(&p.number, p.flag(), p.number, "the port for "+p.purpose)
		if p.allowed != nil {
			flags.Var(p.allowed, "allowed-sources-"+p.name, "replaces --allowed-sources for --"+p.flag())
		}
	}
	flags.Uint16Var(&o.firstTLSPort, "tls-ports-from", 10300, fmt.Sprintf("the first of %d ports for listed TLS ports by name", namedoors.Span))
	flags.StringVar(&o.connectSocket, "connect-socket", "", "a Unix socket on which to take HTTP CONNECT requests for nodes")
	flags.Var(o.serverAddresses, "server-address", "addresses for agents to dial, as host[:port] or a ws:// or wss:// URL (default: discovered)")
	flags.Uint16Var(&o.kubeletPort, "kubelet-port", 10250, "the kubelets' port")
	flags.StringVar(&o.portsDir, "ports-dir", "", "where the ConfigMap that lists further ports is mounted")

	flags.BoolVar(&o.intercept, "intercept", true, "catch connections to edge nodes' addresses with iptables")
	flags.StringVar(&o.backend, "iptables-backend", "auto", "auto, nft or legacy")
	flags.DurationVar(&o.resyncPeriod, "resync-period", 10*time.Second, "how soon rules that others removed come back")

	flags.BoolVar(&o.serveDNS, "dns", true, "answer DNS queries for node names")
	flags.Var(o.dnsAnswer, "dns-answer", "the addresses that an edge node's name resolves to (default: Service culvert's)")
	flags.Var(o.dnsUpstreams, "dns-upstream", "where to send other queries, as IP[:port] (default: Service kube-system/kube-dns, then the host's resolvers)")
	flags.StringVar(&o.clusterDomain, "cluster-domain", "cluster.local", "the cluster's DNS domain")

	flags.DurationVar(&o.lifetime, "certificate-lifetime", 30*24*time.Hour, "how long certificates last, from 1m")
	flags.StringVar(&o.approval, "approval", "auto", "who approves valid certificate requests: auto, or manual for a person")
	flags.StringVar(&o.caSecret, "ca-secret", "culvert-ca", "the Secret that holds the CA")
	flags.BoolVar(&o.ownCA, "own-ca", false, "wait for the CA Secret to be provided, and never write it")
	flags.Var(o.revoked, "revoked-nodes", "nodes that get no certificate and no link")
	flags.StringVar(&o.agentAccount, "agent-service-account", "culvert-agent", "the ServiceAccount that gets agent certificates")
	flags.StringVar(&o.serverAccount, "server-service-account", "culvert-server", "the ServiceAccount that gets server certificates")

	flags.DurationVar(&o.handshakeTimeout, "handshake-timeout", 10*time.Second, "how long a connection may take to say who or what it is for")
	flags.IntVar(&o.maxHandshakeRate, "max-handshake-rate", 500, "the most link handshakes a second")
	flags.IntVar(&o.maxPending, "max-pending", 4096, "the most unidentified connections at the link port, and at the doors")
	flags.IntVar(&o.maxPendingPerSource, "max-pending-per-source", 1024, "the same for one source address, which a whole site may share")
	flags.IntVar(&o.maxStreamsPerLink, "max-streams-per-link", 1024, "the most streams open to one agent")
	flags.IntVar(&o.maxHeaderBytes, "max-header-bytes", 64<<10, "the largest HTTP header")
	flags.IntVar(&o.maxCSRsPerNode, "max-csrs-per-node", 10, "the most certificate requests of one node in a minute")
	flags.Var(&o.bufferBudget, "buffer-budget", "memory for the buffers of all streams")

	flags.StringVar(&o.auditLog, "audit-log", "", "a file, or - for standard output, that gets a JSON line for each connection")
	flags.DurationVar(&o.shutdownGrace, "shutdown-grace", 3*time.Second, "how long a stopping replica goes on serving open streams")
	flags.BoolVar(&o.profiling, "profiling", false, "serve /debug/pprof on the metrics port")
}

func parseUpstream(text string) (netip.AddrPort, error) {
	if address, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(address, 53), nil
	}
	upstream, err := netip.ParseAddrPort(text)
	if err != nil {
		return upstream, fmt.Errorf("%q is not an IP address with an optional port", text)
	}
	return upstream, nil
}

// parsed holds the flags that need reading beyond their type.
type parsed struct {
	edge    labels.Selector
	backend dnat.Backend
}

// validate reports every bad flag at once.
func (o *options) validate() (parsed, error) {
	var p parsed
	var edgeErr, backendErr, bindErr error
	if p.edge, edgeErr = labels.Parse(o.edgeSelector); edgeErr == nil && p.edge.Empty() {
		edgeErr = errors.New("it is empty, and would make every node an edge node")
	}
	p.backend, backendErr = dnat.ParseBackend(o.backend)
	_, bindErr = netip.ParseAddr(cmp.Or(o.bindAddress, "::"))
	return p, errors.Join(
		inFlag("edge-selector", edgeErr),
		inFlag("iptables-backend", backendErr),
		inFlag("bind-address", bindErr),
		require(o.approval == "auto" || o.approval == "manual", "approval", "%q is neither auto nor manual", o.approval),
		require(o.lifetime >= time.Minute, "certificate-lifetime", "%s is under the minimum of 1m", o.lifetime),
		require(o.shutdownGrace >= 0, "shutdown-grace", "%s is negative", o.shutdownGrace),
		o.validatePorts(),
		daemon.CheckName("node-name", o.nodeName),
		daemon.CheckName("namespace", o.namespace),
		daemon.CheckName("daemonset", o.daemonSet),
		daemon.CheckName("ca-secret", o.caSecret),
		daemon.CheckName("agent-service-account", o.agentAccount),
		daemon.CheckName("server-service-account", o.serverAccount),
		daemon.CheckName("cluster-domain", strings.ToLower(strings.TrimSuffix(o.clusterDomain, "."))),
		daemon.CheckPositive("kubelet-port", o.kubeletPort),
		daemon.CheckPositive("resync-period", o.resyncPeriod),
		daemon.CheckPositive("handshake-timeout", o.handshakeTimeout),
		daemon.CheckPositive("max-handshake-rate", o.maxHandshakeRate),
		daemon.CheckPositive("max-pending", o.maxPending),
		daemon.CheckPositive("max-pending-per-source", o.maxPendingPerSource),
		daemon.CheckPositive("max-streams-per-link", o.maxStreamsPerLink),
		daemon.CheckPositive("max-header-bytes", o.maxHeaderBytes),
		daemon.CheckPositive("max-csrs-per-node", o.maxCSRsPerNode),
	)
}

func (o *options) validatePorts() error {
	problems := []error{require(o.firstTLSPort > 0 && o.firstTLSPort <= math.MaxUint16-namedoors.Span,
		"tls-ports-from", "%d is not the first of %d ports", o.firstTLSPort, namedoors.Span)}
	taken := map[uint16]string{}
	for _, p := range o.ports() {
		problems = append(problems,
			daemon.CheckPositive(p.flag(), p.number),
			require(taken[p.number] == "", p.flag(), "%d is also --%s; give each its own port", p.number, taken[p.number]),
			require(!o.layout().IsTLS(p.number), p.flag(), "%d is among the ports that --tls-ports-from sets aside; move one", p.number))
		taken[p.number] = p.flag()
	}
	return errors.Join(problems...)
}

func (o *options) layout() namedoors.Layout {
	return namedoors.Layout{Plain: o.http.number, FirstTLS: o.firstTLSPort}
}

func require(ok bool, flag, format string, args ...any) error {
	if ok {
		return nil
	}
	return inFlag(flag, fmt.Errorf(format, args...))
}

func inFlag(flag string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("--%s: %w", flag, err)
}
