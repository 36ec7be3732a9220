package serverinfo

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/pki"
)

const readTimeout = 10 * time.Second

// ConfigMaps reads those of Culvert's namespace.
type ConfigMaps interface {
	Get(context.Context, string, metav1.GetOptions) (*corev1.ConfigMap, error)
}

// FromConfigMap returns a node's cache, which starts with the copy that stateDir holds, if any.
func FromConfigMap(ctx context.Context, configMaps ConfigMaps, stateDir string) *Cache {
	return New(configMap{configMaps, stateDir}, pki.LoadInfo(ctx, stateDir))
}

// configMap is the Source of an agent that can ask the apiserver.
type configMap struct {
	client   ConfigMaps
	stateDir string
}

func (c configMap) Keep(_ context.Context, info *pki.Info) error {
	return pki.SaveInfo(c.stateDir, info)
}

func (c configMap) Fetch(ctx context.Context) (*pki.Info, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	object, err := c.client.Get(ctx, pki.InfoName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, fmt.Errorf("waiting for culvert-server to publish ConfigMap %s; check that the server is running", pki.InfoName)
	case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
		return nil, fmt.Errorf("the apiserver does not let the agent read ConfigMap %s; check its credentials and role: %w", pki.InfoName, err)
	case pki.WrongDates(err):
		return nil, fmt.Errorf("cannot verify the apiserver: %w", pki.BlameClock(err))
	case err != nil:
		return nil, fmt.Errorf("cannot reach the apiserver; if this node cannot use that address, set the chart's agent.apiServer: %w", err)
	}
	info, err := pki.ParseInfo(object.Data)
	if err != nil {
		return nil, fmt.Errorf("waiting for culvert-server to complete ConfigMap %s: %w", pki.InfoName, err)
	}
	return info, nil
}
