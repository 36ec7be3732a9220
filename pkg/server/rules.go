package server

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/dnat"
)

const cleanupTimeout = 8 * time.Second

// startIntercepting keeps the rules until end is called. That returns a function which settles what becomes of them.
func (s *server) startIntercepting(ctx context.Context, inherited bool) (end func(handingOver bool) (settle func())) {
	if s.interceptor == nil {
		return func(bool) func() { return func() {} }
	}
	if inherited {
		s.interceptor.Inherit()
	}
	successors := cluster.NewSuccessor(s.client, s.namespace, s.daemonSet, s.nodeName)
	stopWatching, stopSyncing := start(ctx, successors.Run), start(ctx, s.interceptor.Run)
	stopForPods := start(ctx, func(ctx context.Context) { s.interceptPods(ctx, inherited) })
	return func(handingOver bool) func() {
		stopForPods()
		stopSyncing()
		return func() {
			defer stopWatching()
			// The next server may know no pods. With nobody to update their rules, those
			// would catch addresses that pass to cloud pods.
			if !handingOver && s.pods.interceptor != nil {
				removePodRules(ctx)
			}
			settleRules(ctx, successors.None(ctx))
		}
	}
}

func (s *server) interceptPods(ctx context.Context, inherited bool) {
	if s.pods.interceptor == nil {
		removePodRules(ctx)
		return
	}
	if inherited {
		s.pods.interceptor.Inherit()
	}
	s.pods.interceptor.Run(ctx)
}

func removePodRules(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	if err := dnat.CleanupPods(ctx); err != nil {
		klog.FromContext(ctx).Error(err, "Rules for pods may remain; run culvert-server cleanup on this host")
	}
}

func settleRules(ctx context.Context, noSuccessor string) {
	logger := klog.FromContext(ctx)
	if noSuccessor == "" {
		logger.Info("Leaving the interception rules to this host's next server; if none comes, run culvert-server cleanup here")
		return
	}
	ctx, cancel := context.WithTimeout(ctx, cleanupTimeout)
	defer cancel()
	if err := dnat.Cleanup(ctx); err != nil {
		logger.Error(err, "Rules remain; run culvert-server cleanup on this host")
		return
	}
	logger.Info("Removed the interception rules, as no server will follow on this host", "cause", noSuccessor)
}
