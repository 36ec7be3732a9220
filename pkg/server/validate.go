package server

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"culvert.dev/culvert/pkg/internal/daemon"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/nodeapi"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/dnat"
)

// parsed holds the flags that need reading beyond their type.
type parsed struct {
	edge    nodeapi.EdgeSelector
	backend dnat.Backend
	// tunnelRanges hold the tunnel addresses that this host captures.
	tunnelRanges []netip.Prefix
	// plan divides the memory.
	plan link.Plan
}

// validate reports every bad flag at once.
func (o *options) validate() (parsed, error) {
	p := parsed{plan: o.memory.Plan(math.MaxInt)}
	var edgeErr, backendErr, rangeErr, bindErr error
	p.edge, edgeErr = nodeapi.ParseEdgeSelector(o.edgeSelectors...)
	p.backend, backendErr = dnat.ParseBackend(o.backend)
	p.tunnelRanges, rangeErr = cluster.NodeRanges(o.dnsNodeRanges.Values)
	p.tunnelRanges = o.usedRanges(p.tunnelRanges)
	_, bindErr = netip.ParseAddr(cmp.Or(o.bindAddress, "::"))
	return p, errors.Join(
		inFlag("edge-selector", edgeErr),
		inFlag("iptables-backend", backendErr),
		inFlag("dns-node-range", rangeErr),
		inFlag("bind-address", bindErr),
		require(slices.Contains([]string{pki.ViaAuto, pki.ViaAlways, pki.ViaNever}, o.linkViaAPIServer), "link-via-apiserver", "%q is not auto, always or never", o.linkViaAPIServer),
		require(o.resumeWindow >= time.Second && o.resumeWindow <= link.MaxResumeWindow, "link-resume-window", "%s is not from 1s to 1h", o.resumeWindow),
		require(o.approval == "auto" || o.approval == "manual", "approval", "%q is neither auto nor manual", o.approval),
		require(o.lifetime >= time.Minute, "certificate-lifetime", "%s is under the minimum of 1m", o.lifetime),
		require(o.rebalanceAfter >= 0, "rebalance-after", "%s is negative", o.rebalanceAfter),
		require(o.shutdownGrace >= 0, "shutdown-grace", "%s is negative", o.shutdownGrace),
		require(o.drainTimeout >= 0, "drain-timeout", "%s is negative", o.drainTimeout),
		o.validatePorts(),
		o.stock.validate(),
		daemon.CheckName("node-name", o.nodeName),
		daemon.CheckName("namespace", o.namespace),
		daemon.CheckName("daemonset", o.daemonSet),
		daemon.CheckName("ca-secret", o.caSecret),
		daemon.CheckName("revoked-configmap", cmp.Or(o.revokedConfigMap, "none")),
		daemon.CheckName("agent-service-account", o.agentAccount),
		daemon.CheckName("server-service-account", o.serverAccount),
		daemon.CheckName("cluster-domain", strings.ToLower(strings.TrimSuffix(o.clusterDomain, "."))),
		daemon.CheckPositive("kubelet-port", o.kubeletPort),
		daemon.CheckPositive("resync-period", o.resyncPeriod),
		daemon.CheckPositive("handshake-timeout", o.handshakeTimeout),
		daemon.CheckPositive("max-handshake-rate", o.maxHandshakeRate),
		daemon.CheckPositive("max-pending", o.maxPending),
		daemon.CheckPositive("max-pending-per-source", o.maxPendingPerSource),
		daemon.CheckPositive("max-connections-per-source", o.maxConnectionsPerSource),
		daemon.CheckPositive("max-streams-per-link", o.maxStreamsPerLink),
		daemon.CheckPositive("max-header-bytes", o.maxHeaderBytes),
		daemon.CheckPositive("max-csrs-per-node", o.maxCSRsPerNode),
	)
}

func (o *options) validatePorts() error {
	problems := []error{require(o.firstTLSPort > 0 && o.firstTLSPort <= math.MaxUint16-cluster.TLSPorts,
		"tls-ports-from", "%d is not the first of %d ports", o.firstTLSPort, cluster.TLSPorts)}
	taken := map[uint16]string{}
	for _, p := range o.ports() {
		if !o.serves(p) {
			continue
		}
		problems = append(problems,
			daemon.CheckPositive(p.flag(), p.number),
			require(taken[p.number] == "", p.flag(), "%d is also --%s; give each its own port", p.number, taken[p.number]),
			require(!o.layout().IsTLS(p.number), p.flag(), "%d is among the ports that --tls-ports-from sets aside; move one", p.number))
		taken[p.number] = p.flag()
	}
	return errors.Join(problems...)
}

func (o *options) layout() cluster.Layout {
	return cluster.Layout{Plain: o.http.number, FirstTLS: o.firstTLSPort}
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
