package server

import (
	"context"
	"fmt"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"culvert.dev/culvert/pkg/internal/kube"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/memberapi"
	"culvert.dev/culvert/pkg/internal/memberapi/memberclient"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/server/internal/hub"
	"culvert.dev/culvert/pkg/server/internal/mirror"
)

// dependencies are what a server gets from the apiserver. Tests put fakes in their place.
type dependencies struct {
	identity identity
	// Each client has a rate limit of its own. Only client writes the Lease, so a
	// fleet that enrols, or a stranger who causes reviews, cannot delay that.
	client, reviewClient, signingClient, joinClient, stockClient, conditionClient kubernetes.Interface

	memberClusters interface {
		hub.Clusters
		mirror.Lister[*memberapi.MemberClusterList]
	}
	joinRecords hub.Records
}

// identity is the replica's rotating certificate. *pki.Holder is one.
type identity interface {
	linkclient.Identity
	SetTrust(*pki.Trust)
	Run(context.Context)
}

// newDependencies makes the clients, and no call.
func (o *options) newDependencies(ctx context.Context) (d dependencies, err error) {
	config, err := kube.Config(program, o.kubeconfig, "")
	if err != nil {
		return d, err
	}
	limited := func(perSecond int) *rest.Config {
		config := rest.CopyConfig(config)
		config.QPS, config.Burst = float32(perSecond), 2*perSecond
		return config
	}
	// Reviews and conditions pace themselves.
	for client, perSecond := range map[*kubernetes.Interface]int{
		&d.client: 20, &d.reviewClient: 1000, &d.signingClient: 200, &d.joinClient: 200, &d.stockClient: 100, &d.conditionClient: 50,
	} {
		if *client, err = kubernetes.NewForConfig(limited(perSecond)); err != nil {
			return d, fmt.Errorf("making the API client: %w", err)
		}
	}
	if d.memberClusters, err = memberclient.New(limited(200)); err != nil {
		return d, err
	}
	if d.joinRecords, err = memberclient.ForRecords(limited(200)); err != nil {
		return d, err
	}
	csrs := d.client.CertificatesV1().CertificateSigningRequests()
	d.identity, err = pki.NewHolder(ctx, pki.HolderOptions{Client: csrs, Role: pki.Server, Name: o.nodeName, Dir: o.stateDir})
	return d, inFlag("state-dir", err)
}
