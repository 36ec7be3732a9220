package server

import (
	"errors"
	"net/netip"
	"strconv"
	"time"

	"github.com/spf13/pflag"

	"culvert.dev/culvert/pkg/internal/daemon"
)

// addYurtFlags accepts the flags of yurt-tunnel-server. Call it after addFlags.
func (o *options) addYurtFlags(flags *pflag.FlagSet) {
	yurt := daemon.NewForeignFlags(flags)
	o.foreign = yurt
	for name, own := range map[string]string{
		"kube-config":               "kubeconfig",
		"cert-dir":                  "state-dir",
		"tunnel-agent-connect-port": o.link.flag(),
		"secure-port":               o.name.flag(),
		"insecure-port":             o.http.flag(),
		"meta-port":                 o.metrics.flag(),
		"enable-iptables":           "intercept",
		"enable-dns-controller":     "yurt-tunnel-nodes",
	} {
		yurt.Alias(name, own)
	}
	for name, why := range map[string]string{
		"cert-dns-names":  "agents verify one fixed name, and callers see the kubelet's own certificate",
		"cert-ips":        "agents verify one fixed name, and callers see the kubelet's own certificate",
		"dns-sync-period": "records are written as soon as they differ",
		"server-count":    "an agent holds one link, and replicas find each other",
	} {
		yurt.Idle(name, why)
	}

	yurt.Func("insecure-bind-address", func(value string) error {
		_, err := netip.ParseAddr(value)
		o.http.host, o.metrics.host = value, value
		return err
	})
	yurt.Func("iptables-sync-period", func(value string) error {
		seconds, err := strconv.ParseInt(value, 10, 32)
		if err != nil {
			return errors.New("want a whole number of seconds")
		}
		o.resyncPeriod = time.Duration(max(seconds, 15)) * time.Second
		return nil
	})
	yurt.Func("proxy-strategy", func(value string) error {
		if value != "destHost" {
			return errors.New("only destHost applies: an agent dials nothing but its own node, so no other can stand in for it")
		}
		return nil
	})
	yurt.Func("egress-selector-enable", func(value string) error {
		if enable, err := strconv.ParseBool(value); err != nil || enable {
			return errors.New("set --connect-socket or --grpc-socket instead, as the chart's egress.enabled does")
		}
		return nil
	}).NoOptDefVal = "true"
}
