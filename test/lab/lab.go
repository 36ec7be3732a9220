// Package lab runs a real Kubernetes cluster in network namespaces, with edge
// nodes behind NAT. It needs root and no container engine.
//
//	cloud-1 10.0.0.10 ─┐           ┌─ nat-edge-a 198.18.0.21 ── edge-a 192.168.1.10
//	cloud-2 10.0.0.11 ─┴─ router ──┼─ nat-edge-b 198.18.0.22 ── edge-b 192.168.2.10
//	                               └─ nat-edge-c 198.18.0.23 ── edge-c 192.168.2.10
//
// It is set up as kubeadm leaves a cluster, and sites know the cloud by one
// public address, 198.18.0.10, which the router translates to cloud-1's.
//
// No namespace has a link to the host's network. A lab ends with the process
// that started it, however that ends, unless it was asked to be kept.
//
// It serves Culvert's own tests, and its API may change in any release.
package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// The nodes of every lab that is not bare.
const (
	Cloud1 = "cloud-1" // the control plane; iptables on nft
	Cloud2 = "cloud-2" // legacy iptables
	EdgeA  = "edge-a"  // may dial only the apiserver's port
	EdgeB  = "edge-b"
	EdgeC  = "edge-c" // at another site than EdgeB, with the same addresses
)

// Node labels that the lab sets.
const (
	EdgeLabel         = "openyurt.io/is-edge-worker"
	ControlPlaneLabel = "node-role.kubernetes.io/control-plane"
)

// DefaultName names the lab that the tests and "make lab-up" share.
const DefaultName = "lab"

// ErrNotUp means that there is no running lab to attach to.
var ErrNotUp = errors.New(`the lab is not up; start it with "make lab-up"`)

// Options say what Up starts. The zero value gives the whole cluster.
type Options struct {
	// Name keeps labs apart. The default is DefaultName.
	Name string
	// Bare starts only etcd and the apiserver, as plain processes on ControlPlane.
	Bare bool
	// Keep leaves the lab running after this process, until Down.
	Keep bool
	// APIServer is the apiserver's first configuration.
	APIServer APIServer
	// Congestion is the hosts' default TCP congestion control. Without it they use
	// cubic through their gateway, and the real host's on their own network.
	Congestion string
	// Progress gets a line for each step.
	Progress io.Writer
}

// Lab is a running cluster. Its methods are safe for concurrent use.
type Lab struct {
	// Client acts as the cluster's administrator.
	Client kubernetes.Interface

	name       string
	dir        string
	progress   io.Writer
	congestion string
	ca         *authority
	config     *rest.Config
	janitor    *janitor // nil unless this process owns the lab

	wiring sync.Mutex // held while picking a free address
}

// Up starts a lab, first clearing whatever a dead one of that name left behind.
func Up(ctx context.Context, o Options) (*Lab, error) {
	l, err := newLab(o.Name)
	if err != nil {
		return nil, err
	}
	l.congestion = o.Congestion
	if o.Progress != nil {
		l.progress = o.Progress
	}
	if err := checkTools(o.Bare); err != nil {
		return nil, err
	}
	if err := l.claim(ctx); err != nil {
		return nil, err
	}
	began := time.Now()
	if err := l.start(ctx, o); err != nil {
		if ctx.Err() == nil {
			err = fmt.Errorf("%w\n%s", err, l.DaemonLogs(8))
		}
		return nil, errors.Join(err, l.Close())
	}
	l.report("The lab is up after %s", time.Since(began).Round(time.Second))
	if o.Keep {
		l.janitor.dismiss()
		l.janitor = nil
	}
	return l, nil
}

// Attach returns a lab that is already up, or ErrNotUp. Closing it leaves it running.
func Attach(ctx context.Context, name string) (*Lab, error) {
	l, err := newLab(name)
	if err != nil {
		return nil, err
	}
	if !l.running(ctx) {
		return nil, ErrNotUp
	}
	if l.ca, err = loadAuthority(l.dir); err != nil {
		return nil, err
	}
	return l, l.connect()
}

// Down removes the named lab, or what is left of it.
func Down(name string) error {
	l, err := newLab(name)
	if err != nil {
		return err
	}
	return l.teardown(everyHost)
}

// Close takes the lab down if it belongs to this process.
func (l *Lab) Close() error {
	if l.janitor == nil {
		return nil
	}
	return l.janitor.finish()
}

// Path returns a path in the lab's folder, which nodes see at the same place.
func (l *Lab) Path(elem ...string) string {
	return filepath.Join(l.dir, filepath.Join(elem...))
}

func newLab(name string) (*Lab, error) {
	name = cmp.Or(name, DefaultName)
	if err := checkName(name); err != nil {
		return nil, err
	}
	if os.Geteuid() != 0 {
		return nil, errors.New("the lab needs root, to make network namespaces and run kubelets")
	}
	return &Lab{name: name, dir: filepath.Join(stateRoot, name), progress: io.Discard}, nil
}

func (l *Lab) start(ctx context.Context, o Options) error {
	l.report("Making the networks and certificates")
	if err := l.makeRouter(ctx); err != nil {
		return err
	}
	if err := l.makeCredentials(); err != nil {
		return err
	}
	if err := l.connect(); err != nil {
		return err
	}
	start := l.startCluster
	if o.Bare {
		start = l.startBare
	}
	if err := start(ctx, o.APIServer); err != nil {
		return err
	}
	return os.WriteFile(l.Path(readyFile), nil, 0o600)
}

func (l *Lab) startCluster(ctx context.Context, apiserver APIServer) error {
	if err := errors.Join(l.translatePublicAddress(ctx), l.writeBusyboxImage()); err != nil {
		return err
	}
	var nodes []*Node
	for _, spec := range []NodeSpec{
		{Name: Cloud1, Labels: map[string]string{ControlPlaneLabel: ""}},
		{Name: Cloud2, LegacyIPTables: true},
		{Name: EdgeA, Edge: true, Subnet: 1, Reach: APIServerOnly},
		{Name: EdgeB, Edge: true, Subnet: 2},
		{Name: EdgeC, Edge: true, Subnet: 2},
	} {
		node, err := l.wireNode(ctx, spec)
		if err != nil {
			return err
		}
		nodes = append(nodes, node)
	}

	l.report("Booting five nodes, etcd and the apiserver")
	first, others := nodes[0], nodes[1:]
	boots, bootCtx := errgroup.WithContext(ctx)
	boots.Go(func() error { return l.startControlPlane(bootCtx, first, apiserver) })
	for _, node := range others {
		boots.Go(func() error { return node.boot(bootCtx) })
	}
	if err := boots.Wait(); err != nil {
		return err
	}

	l.report("Joining the nodes and starting a pod on each")
	joins, joinCtx := errgroup.WithContext(ctx)
	for _, node := range nodes {
		joins.Go(func() error { return node.join(joinCtx) })
	}
	joins.Go(func() error { return l.publishClusterInfo(joinCtx) })
	if err := joins.Wait(); err != nil {
		return err
	}
	return l.startCoreDNS(ctx)
}

func (l *Lab) report(format string, args ...any) {
	fmt.Fprintf(l.progress, "==> "+format+"\n", args...)
}

// patience bounds each wait. It suits a small machine that is busy with other work.
const patience = 3 * time.Minute

// Await polls check until it returns nil. If it never does, the error holds the last that check returned.
func Await(ctx context.Context, what string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var last error
	for pause := 20 * time.Millisecond; ; pause = min(pause*3/2, 250*time.Millisecond) {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w; last: %w", what, context.Cause(ctx), last)
		case <-time.After(pause):
		}
	}
}
