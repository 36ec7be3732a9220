package cluster

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/nodeapi"
	"culvert.dev/culvert/pkg/server/internal/mirror"
)

// revocations is what the ConfigMap of revoked nodes has said so far.
type revocations struct {
	// names is nil until a sound list has been read.
	names   sets.Set[string]
	problem error
}

// Revoked reports whether a node may have no certificate and no link. Until the list is known, that is true of all.
func (w *Watcher) Revoked(node string) bool {
	listed := w.revoked.Get().names
	return listed == nil || listed.Has(node) || slices.Contains(w.options.Revoked, node)
}

// followRevoked lets only a sound list take a name off, so that no slip lets a node back in.
func (w *Watcher) followRevoked(ctx context.Context) {
	name, bell := w.options.RevokedConfigMap, latest.NewBell()
	logger := klog.FromContext(ctx).WithValues("configMap", name)
	source := mirror.OfConfigMap(w.options.Client.CoreV1().ConfigMaps(w.options.Namespace), name, bell.Ring)
	var reading sync.WaitGroup
	defer reading.Wait()
	reading.Go(func() { source.Run(ctx) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-bell:
		}
		data, _ := source.Get(w.options.Namespace + "/" + name)
		names, err := nodeapi.ParseRevoked(data)
		next := revocations{names: sets.New(names...)}
		before := w.revoked.Get()
		switch {
		case err != nil:
			next = revocations{problem: fmt.Errorf("cannot read the revoked nodes in ConfigMap %s: %w; helm upgrade restores it", name, err)}
			if before.names != nil {
				next.names = before.names.Clone().Insert(names...)
			}
			logger.Error(next.problem, "No node is taken off the list meanwhile, and a server that starts links none")
		case before.problem != nil || !before.names.Equal(next.names):
			logger.Info("Read the revoked nodes", "count", len(next.names))
		}
		w.revoked.Set(next)
		w.bell.Ring()
	}
}
