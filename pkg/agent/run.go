package agent

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/agent/internal/complaint"
	"culvert.dev/culvert/pkg/agent/internal/directory"
	"culvert.dev/culvert/pkg/agent/internal/local"
	"culvert.dev/culvert/pkg/internal/daemon"
	"culvert.dev/culvert/pkg/internal/kube"
	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/ports"
	"culvert.dev/culvert/pkg/internal/tether"
	"culvert.dev/culvert/pkg/internal/uplink"
	"culvert.dev/culvert/pkg/internal/version"
	"culvert.dev/culvert/pkg/link"
)

func (o *options) run(ctx context.Context) error {
	if err := o.validate(); err != nil {
		return err
	}
	config, err := kube.Config(program, o.kubeconfig, o.apiServer)
	if err != nil {
		return err
	}
	config.Wrap(newHangUp)
	shareProxy(config)
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return fmt.Errorf("making the API client: %w", err)
	}
	health, err := new(net.ListenConfig).Listen(ctx, "tcp", o.healthAddress)
	if err != nil {
		return fmt.Errorf("--health-address: %w", err)
	}
	holder, err := pki.NewHolder(ctx, pki.HolderOptions{Client: client, Role: pki.Agent, Name: o.nodeName, Dir: o.stateDir})
	if err != nil {
		_ = health.Close()
		return fmt.Errorf("--state-dir: %w", err)
	}
	klog.FromContext(ctx).Info("Starting", "version", version.String(), "node", o.nodeName, "apiServer", config.Host)
	o.foreign.Explain(ctx)

	ctx, stop := context.WithCancel(ctx)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer stop()

	var listed latest.Value[ports.Set]
	_, loaded := listed.Watch()
	tasks.Go(func() {
		ports.Watch(ctx, o.portsDir, o.kubeletPort, func(set ports.Set) { listed.Set(set.WithHTTP(o.readOnlyPort)) })
	})
	<-loaded

	registry := daemon.NewRegistry()
	node := local.New(o.nodeName, o.nodeAddresses.Values, listed.Get, registry)
	servers := directory.New(ctx, client.CoreV1().ConfigMaps(o.namespace), o.stateDir)
	complaints := complaint.New(client.CoreV1(), o.nodeName)
	line := tether.New(tether.Options{
		Identity:  holder,
		Addresses: o.addresses(servers),
		Dialer:    &uplink.Dialer{Proxy: uplink.ProxyFromEnvironment()},
		MaxRetry:  tether.AgentMaxRetry,
		Link: link.Config{
			Budget:     link.NewBudget(int(o.bufferBudget)),
			MaxStreams: o.maxStreams,
			OnStream:   func(_ *link.Session, stream *link.Stream) { node.Serve(ctx, stream) },
		},
		Greeted: func(greeting tether.Greeting) {
			servers.Greeted(greeting)
			complaints.Greeted(greeting)
		},
		Failed: func(cause error) {
			servers.Unlinked(cause)
			complaints.Unlinked(cause)
		},
	})
	ready := func() error {
		_, err := line.Linked()
		return err
	}
	registerLinked(registry, ready)

	tasks.Go(func() { holder.Run(ctx) })
	tasks.Go(func() { servers.FollowRenewals(ctx, holder) })
	tasks.Go(func() { line.Run(ctx) })
	tasks.Go(func() { complaints.Run(ctx) })
	tasks.Go(func() {
		servers.Run(ctx, func(info *pki.Info) {
			holder.SetTrust(info.Trust)
			line.Reconsider()
		})
	})
	return daemon.ServeStatus(ctx, health, daemon.StatusRoutes(registry, ready, o.profiling))
}

// addresses prefers the flag to what the server publishes.
func (o *options) addresses(servers *directory.Directory) func() ([]uplink.Address, error) {
	if len(o.servers.Values) == 0 {
		return servers.Addresses
	}
	return func() ([]uplink.Address, error) {
		_, err := servers.Info()
		return o.servers.Values, err
	}
}

func registerLinked(registerer prometheus.Registerer, ready func() error) {
	registerer.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "culvert_agent_linked",
		Help: "Whether the agent has a link to a server.",
	}, func() float64 {
		if ready() != nil {
			return 0
		}
		return 1
	}))
}
