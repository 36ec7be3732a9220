package server

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/handover"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/version"
)

// run makes a server of the flags, and runs it.
func (o *options) run(stop context.Context) error {
	p, err := o.validate()
	if err != nil {
		return err
	}
	opened, err := o.open(stop, handover.New(pki.Server, o.namespace, o.nodeName))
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
	klog.FromContext(stop).Info("Starting", "version", version.String(), "node", o.nodeName)
	o.foreign.Explain(stop)
	return s.run(stop)
}

// run serves until stop ends or a listener fails. It then hands over to a process that stands
// by, or else winds down in order: leadership, agents, rules, connections.
func (s *server) run(stop context.Context) (err error) {
	lasting := context.WithoutCancel(stop)

	s.events.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: s.client.CoreV1().Events("")})
	defer s.events.Shutdown()
	if s.audit != nil {
		defer start(lasting, s.audit.Run)()
	}

	serving, stopServing := context.WithCancel(lasting)
	tasks, serving := errgroup.WithContext(serving)
	defer func() {
		s.links.Close()
		goodbyes := time.After(linkclient.GoodbyeTime)
		stopServing()
		err = errors.Join(err, tasks.Wait())
		<-goodbyes
	}()
	// DNS and the status pages keep no state, so they go on until the new process serves too.
	answering, stopAnswering := context.WithCancel(serving)
	defer stopAnswering()
	s.follow(serving, tasks)
	defer start(stop, s.publishAPIServer)()

	tookOver, err := s.standBy(stop, serving, sync.OnceFunc(func() {
		tasks.Go(func() error { return s.serveStatus(answering) })
		s.started()
	}))
	if stop.Err() != nil && tookOver == nil {
		return nil
	} else if err != nil {
		return err
	}
	stopIntercepting := s.startIntercepting(lasting, tookOver != nil)
	s.active.Store(true)
	s.serve(serving, answering, tasks)
	resigned := make(chan struct{})
	tasks.Go(func() error {
		defer close(resigned)
		return s.campaign(serving, stop)
	})
	if tookOver != nil {
		tookOver()
	}

	var successor *handover.Successor
	select {
	case <-stop.Done():
		successor = s.beginHandOver(serving, resigned)
	case <-serving.Done():
	}
	if successor == nil {
		s.drain(serving)
		stopIntercepting(false)()
		return nil
	}
	settleRules := stopIntercepting(true)
	s.handOver(serving, successor)
	stopAnswering()
	settleRules()
	successor.Drain(serving, s.drainTimeout, s.leftOver)
	return nil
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
