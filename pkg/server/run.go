package server

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/daemon"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/version"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/dnat"
)

const cleanupTimeout = 8 * time.Second

// run makes a server of the flags, and runs it.
func (o *options) run(stop context.Context) error {
	p, err := o.validate()
	if err != nil {
		return err
	}
	opened, err := o.open(stop)
	defer opened.close()
	if err != nil {
		return err
	}
	d, err := o.newDependencies(stop)
	if err != nil {
		return err
	}
	s, err := newServer(stop, o, p, d, opened)
	if err != nil {
		return err
	}
	klog.FromContext(stop).Info("Starting", "version", version.String(), "node", o.nodeName, "replica", s.id)
	o.foreign.Explain(stop)
	daemon.Starting(stop)()
	return s.run(stop)
}

// run serves until stop ends or a listener fails, and then winds down in order:
// leadership, agents, rules, connections.
func (s *server) run(stop context.Context) error {
	lasting := context.WithoutCancel(stop)

	s.events.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: s.client.CoreV1().Events("")})
	defer s.events.Shutdown()
	if s.audit != nil {
		defer start(lasting, s.audit.Run)()
	}

	serving, stopServing := context.WithCancel(lasting)
	defer stopServing()
	tasks, serving := errgroup.WithContext(serving)
	s.follow(serving, tasks)
	s.serve(serving, tasks)
	tasks.Go(func() error { return s.campaign(serving, stop) })
	defer start(stop, s.publishAPIServer)()
	stopIntercepting := func() {}
	if s.interceptor != nil {
		stopIntercepting = s.startIntercepting(lasting)
	}

	select {
	case <-stop.Done():
		s.drain(serving)
	case <-serving.Done():
	}
	stopIntercepting()
	s.links.Close()
	goodbyes := time.After(linkclient.GoodbyeTime)
	stopServing()
	err := tasks.Wait()
	<-goodbyes
	return err
}

// start runs a task, and returns a function that ends it and waits for it.
func start(ctx context.Context, task func(context.Context)) (end func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { task(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// campaign gives up leadership as soon as the replica starts to stop, so that
// another is ready to sign its successor's certificate.
func (s *server) campaign(serving, stop context.Context) error {
	ctx, cancel := context.WithCancel(serving)
	defer cancel()
	defer context.AfterFunc(stop, cancel)()
	return s.election.Run(ctx)
}

// startIntercepting returns a function that ends it, and settles what becomes of the rules.
func (s *server) startIntercepting(ctx context.Context) (end func()) {
	successors := cluster.NewSuccessor(s.client, s.namespace, s.daemonSet, s.nodeName)
	stopWatching, stopSyncing := start(ctx, successors.Run), start(ctx, s.interceptor.Run)
	stopForPods := start(ctx, s.interceptPods)
	return func() {
		defer stopWatching()
		stopForPods()
		stopSyncing()
		settleRules(ctx, successors.None(ctx))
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
