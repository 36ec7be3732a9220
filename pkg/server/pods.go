package server

import (
	"context"
	"net/netip"
	"time"

	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/refusal"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/dnat"
)

const (
	maxInDoubt = 20
	// affectNodesPause merges a burst of claims, as each makes the server apply its whole view.
	affectNodesPause = 100 * time.Millisecond
	// podsPatience is how long a server is unready for want of the pods. That holds a rollout
	// back until this host reaches them again, but exec must not wait for them for good.
	podsPatience = 45 * time.Second
)

// podParts reach pods at the edge. It is zero without --pod-cidrs.
type podParts struct {
	claims      *cluster.Pods
	endpoints   *cluster.Endpoints
	interceptor *dnat.PodInterceptor // nil without --intercept
	// affectNodes rings once the pods are read, and when the claims to a node's address change.
	affectNodes latest.Bell
	started     time.Time
}

func (s *server) buildPods() {
	if !s.podsEnabled() {
		return
	}
	pods := &s.pods
	pods.affectNodes, pods.started = latest.NewBell(), time.Now()
	pods.claims = cluster.NewPods(s.client, s.podRanges.Values, s.host.Own, func(address netip.Addr) {
		if view := s.cluster.Views.Get(); !address.IsValid() || view != nil && len(view.Table.Claimants(address)) > 0 {
			pods.affectNodes.Ring()
		} else if pods.interceptor != nil {
			pods.interceptor.Reconsider(address)
		}
	})
	pods.endpoints = cluster.NewEndpoints(s.client)
	if s.intercept {
		pods.interceptor = dnat.NewPods(dnat.PodOptions{
			Ranges: s.podRanges.Values, DoorPort: s.podsPort.number, Resync: s.resyncPeriod, Claimed: pods.claims.Addresses,
			AtEdge: func(address netip.Addr) bool { return pods.claims.AtEdge(s.cluster.Views.Get(), address) },
		})
	}
}

func (s *server) followPods(ctx context.Context) {
	if s.pods.claims == nil {
		return
	}
	defer start(ctx, s.pods.endpoints.Run)()
	defer start(ctx, s.pods.claims.Run)()
	s.proxy.WatchPodPaths(ctx)
}

// intercept leaves a killed server's rules as they are until the pods are read.
func (p podParts) intercept(nodes dnat.Capture) {
	if p.interceptor != nil && p.claims.Ready() == nil {
		p.interceptor.Set(nodes)
	}
}

// problem says why edge pods are not reached yet, though they should be.
func (p podParts) problem() error {
	if p.claims == nil {
		return nil
	}
	if err := p.claims.Ready(); err != nil || p.interceptor == nil {
		return err
	}
	return p.interceptor.Ready()
}

func (p podParts) ready() error {
	if p.claims != nil && p.claims.Ready() != nil && time.Since(p.started) > podsPatience {
		return nil
	}
	return p.problem()
}

func (s *server) podsInDoubt() map[netip.Addr]string {
	view, found := s.cluster.Views.Get(), map[netip.Addr]string{}
	if view == nil {
		return nil
	}
	for _, address := range s.pods.claims.Addresses() {
		if len(found) == maxInDoubt {
			break
		}
		if _, err := s.pods.claims.Decide(view, address); err != nil {
			if why := refusal.From(err); why.Reason == refusal.AmbiguousAddress {
				found[address] = why.Message
			}
		}
	}
	return found
}
