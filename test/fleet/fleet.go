// Package fleet puts thousands of simulated agents before real servers and a
// real apiserver, in a bare lab. The benchmark and the scale tests use it.
//
//	cloud-1 (apiserver) ─┬─ router ── sites: every agent, and what stands in for
//	server-1, server-2 ──┘            the kubelets, behind 250 NAT addresses
//
// It serves Culvert's own tests, and its API may change in any release.
package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	"culvert.dev/culvert/test/lab"
)

// The simulator's package, and where Options.Bin must hold it.
const (
	SimulatorPackage = "./test/fleet/cmd/fleetsim"
	Simulator        = "bench/fleetsim"
)

const (
	// nodeRange holds the nodes' addresses. The router has no route to it.
	nodeRange = "100.64.0.0/10"
	siteCount = 250
)

// Options say what Up starts.
type Options struct {
	// Name is the lab's.
	Name string
	// Bin holds culvert-server and the Simulator.
	Bin       string
	APIServer lab.APIServer
	// Congestion is the lab's.
	Congestion string
	// Members lets member clusters join.
	Members bool
	// Pods lets the agents reach pods in PodRange, and a server after ReachPods.
	Pods bool
	// ViaAPIServer sends every link through the apiserver.
	ViaAPIServer bool
}

// Rig is a cluster with the chart's objects, where no pod runs. Set it up from one
// goroutine.
type Rig struct {
	*lab.Lab
	// Sites is the host of all simulated nodes.
	Sites *lab.Host

	bin         string
	members     bool
	pods        bool
	published   *string
	via         string
	environment []string // what the chart sets for the server
	user        lab.User // as whom it runs the server
	listeners   []net.Listener
	servers     []*Server
	nodes       int
}

// Up returns a rig with no server and no node. The caller closes it.
func Up(ctx context.Context, o Options) (*Rig, error) {
	cluster, err := lab.Up(ctx, lab.Options{Name: o.Name, Bare: true, APIServer: o.APIServer, Congestion: o.Congestion})
	if err != nil {
		return nil, err
	}
	r := &Rig{Lab: cluster, bin: o.Bin, members: o.Members, pods: o.Pods, via: "auto"}
	if o.ViaAPIServer {
		r.via = "always"
	}
	if err := errors.Join(r.install(ctx), r.addSites(ctx)); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// Close ends every process of the rig. It is safe to repeat.
func (r *Rig) Close() error {
	for _, l := range r.listeners {
		_ = l.Close()
	}
	cluster := r.Lab
	if r.Lab = nil; cluster == nil {
		return nil
	}
	return cluster.Close()
}

func (r *Rig) program(name string) string { return filepath.Join(r.bin, name) }

func (r *Rig) install(ctx context.Context) (err error) {
	config := r.Config()
	config.ContentType = runtime.ContentTypeProtobuf // It halves the time that the Nodes take.
	if r.Client, err = kubernetes.NewForConfig(config); err != nil {
		return err
	}
	values := []string{"--set", fmt.Sprint("agent.allowExternal=true,members.enabled=", r.members)}
	if r.pods {
		values = append(values, PodValues()...)
	}
	if err := r.ApplyChart(ctx, values...); err != nil {
		return err
	}
	servers, err := r.Client.AppsV1().DaemonSets(lab.Namespace).Get(ctx, "culvert-server", metav1.GetOptions{})
	if err != nil {
		return err
	}
	for _, variable := range servers.Spec.Template.Spec.Containers[0].Env {
		if variable.ValueFrom == nil {
			r.environment = append(r.environment, variable.Name+"="+variable.Value)
		}
	}
	r.user, err = r.ChartUser(ctx, servers.Name)
	return err
}

// addSites gives each connection that leaves the host the next site's address.
func (r *Rig) addSites(ctx context.Context) (err error) {
	if r.Sites, err = r.AddHost(ctx, "sites", lab.WAN); err != nil {
		return err
	}
	var sites []string
	for i := range siteCount {
		sites = append(sites, fmt.Sprintf("%d: 198.19.0.%d", i, i+1))
	}
	err = errors.Join(
		r.Router().IP(ctx, "route add 198.19.0.0/24 via "+r.Sites.IPv4().String()),
		r.Sites.IP(ctx, "route add local "+nodeRange+" dev lo"),
		r.Sites.NFT(ctx, fmt.Sprintf(`table ip sites { chain out {
			type nat hook postrouting priority srcnat
			oifname eth0 snat to numgen inc mod %d map { %s }
		}; }`, siteCount, strings.Join(sites, ", "))))
	if err == nil && r.pods {
		err = r.addPodNetwork(ctx)
	}
	return errors.Join(err, r.answer(r.Sites, KubeletPort))
}

// answer serves Ask on a host's port until the rig is closed.
func (r *Rig) answer(host *lab.Host, port int) error {
	l, err := host.Listen("tcp4", fmt.Sprint(":", port))
	if err != nil {
		return err
	}
	r.listeners = append(r.listeners, l)
	go serveKubelets(l)
	return nil
}
