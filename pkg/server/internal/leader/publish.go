package leader

import (
	"context"
	"fmt"
	"iter"
	"net/netip"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/kube"
	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/throttle"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/mirror"
	"culvert.dev/culvert/pkg/server/internal/nodedns"
)

const (
	hostsName    = "culvert-nodes"
	fieldManager = "culvert-server"
	writeTimeout = 10 * time.Second
	// lookAgain is how soon a publisher notices what no view tells it.
	lookAgain = time.Second
	// bytesPerSecond paces writes, so a churning fleet does not flood etcd with
	// copies of a large ConfigMap.
	bytesPerSecond = 100 << 10
)

// Publisher writes what follows from the view. Each of its exported methods is
// a duty, which compares the wanted state with the API's and writes if they differ.
type Publisher struct {
	Core      corev1client.CoreV1Interface
	Namespace string
	Views     *latest.Value[*cluster.View]
}

// keep calls reconcile with each view, and regularly, until ctx ends.
func (p *Publisher) keep(ctx context.Context, what string, reconcile func(*cluster.View) error) {
	repeats := throttle.New(time.Minute, 1)
	for {
		view, changed := p.Views.Watch()
		if view != nil {
			if err := reconcile(view); err != nil && ctx.Err() == nil {
				changed = nil // No view makes a retry sooner.
				if repeats.Allow("") {
					klog.FromContext(ctx).Error(err, "Cannot publish; will keep trying", "what", what)
				}
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(lookAgain):
		}
	}
}

// keepConfigMap keeps some keys of a ConfigMap as wanted. Others may own the rest.
func (p *Publisher) keepConfigMap(ctx context.Context, name string, wanted func(view *cluster.View, current map[string]string) map[string]string) {
	configMaps := p.Core.ConfigMaps(p.Namespace)
	listed := latest.NewBell()
	stored := mirror.OfConfigMap(configMaps, name, listed.Ring)
	var mirroring sync.WaitGroup
	defer mirroring.Wait()
	mirroring.Go(func() { stored.Run(ctx) })
	for !stored.HasSynced() {
		select {
		case <-ctx.Done():
			return
		case <-listed:
		}
	}

	p.keep(ctx, "ConfigMap "+name, func(view *cluster.View) error {
		current, _ := stored.Get(p.Namespace + "/" + name)
		data := wanted(view, current)
		size, same := 0, true
		for key, value := range data {
			old, present := current[key]
			size, same = size+len(value), same && present && old == value
		}
		if same {
			return nil
		}
		limited, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		configMap := corev1apply.ConfigMap(name, p.Namespace).WithLabels(map[string]string{"app.kubernetes.io/name": "culvert"}).WithData(data)
		if _, err := configMaps.Apply(limited, configMap, metav1.ApplyOptions{FieldManager: fieldManager, Force: true}); err != nil {
			return fmt.Errorf("applying it: %w", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Duration(size) * time.Second / bytesPerSecond):
		}
		return nil
	})
}

// Hosts keeps the DNS records in ConfigMap culvert-nodes.
func (p *Publisher) Hosts(ctx context.Context) { p.keepHosts(ctx, hostsName, nodedns.HostsData) }

// YurtHosts keeps them where yurt-tunnel's CoreDNS reads them.
func (p *Publisher) YurtHosts(ctx context.Context) {
	p.keepHosts(ctx, "yurt-tunnel-nodes", nodedns.YurtHostsData)
}

func (p *Publisher) keepHosts(ctx context.Context, name string, format func(iter.Seq2[string, []netip.Addr]) (map[string]string, bool)) {
	var source *cluster.View
	var data map[string]string
	complete := true
	p.keepConfigMap(ctx, name, func(view *cluster.View, _ map[string]string) map[string]string {
		if view != source {
			was := complete
			data, complete = format(view.Records())
			if source = view; was && !complete {
				klog.FromContext(ctx).Error(nil, "The node names no longer fit in a ConfigMap; point resolvers at Service culvert-dns, which has them all", "configMap", name)
			}
		}
		return data
	})
}

// Addresses returns the duty that tells agents, in culvert-info, where the
// servers are and when to go through the apiserver. While no address is known it
// leaves the last ones standing.
func (p *Publisher) Addresses(discovery Discovery, join *JoinAddress, via string) func(context.Context) {
	return func(ctx context.Context) {
		began := time.Now()
		p.keepConfigMap(ctx, pki.InfoName, func(view *cluster.View, current map[string]string) map[string]string {
			data := map[string]string{pki.InfoViaKey: via, pki.InfoAddressesKey: current[pki.InfoAddressesKey]}
			// One failed read must not withdraw the only address that some sites can reach.
			joinAddress, known := join.Get(ctx)
			if addresses := discovery.Find(view, joinAddress); len(addresses) > 0 && (known || time.Since(began) > joinLifetime) {
				data[pki.InfoAddressesKey] = strings.Join(addresses, "\n") + "\n"
			}
			return data
		})
	}
}

// APIServer returns a task that keeps the address that nodes join by in the
// ConfigMap that agents mount. Their pods wait for it, so it exists even if empty.
func (p *Publisher) APIServer(join *JoinAddress) func(context.Context) {
	return func(ctx context.Context) {
		p.keepConfigMap(ctx, kube.APIServerConfigMap, func(_ *cluster.View, current map[string]string) map[string]string {
			address, known := join.Get(ctx)
			if !known {
				address = current[kube.APIServerKey]
			}
			return map[string]string{kube.APIServerKey: address}
		})
	}
}
