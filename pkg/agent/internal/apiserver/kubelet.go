package apiserver

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http/httptrace"
	"slices"
)

// refuseKubelets keeps the agent's token from a stolen node, whose serving
// certificate is from the cluster's CA too, and which a stolen server can name in
// culvert-apiserver. YurtHub has such a certificate, but for the configured address.
func (a *Access) refuseKubelets(state tls.ConnectionState) error {
	leaf := state.PeerCertificates[0]
	if slices.Contains(leaf.Subject.Organization, "system:nodes") && leaf.VerifyHostname(a.configured.Host) != nil {
		return fmt.Errorf("what answers there is %.100q, and no apiserver; check ConfigMaps culvert-apiserver and kube-public/cluster-info", leaf.Subject.CommonName)
	}
	return nil
}

// guarded closes a request's connection to a kubelet before anything is sent. client-go takes no VerifyConnection.
func (a *Access) guarded(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		if conn, ok := got.Conn.(*tls.Conn); ok && a.refuseKubelets(conn.ConnectionState()) != nil {
			_ = conn.Close()
		}
	}})
}
