package leader

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
)

// NamedLeases creates a Lease by PUT, which RBAC can restrict to one name. With no
// resourceVersion, that fails if the Lease exists, as a POST does.
type NamedLeases struct {
	coordinationclient.LeasesGetter
}

// Leases implements LeasesGetter.
func (n NamedLeases) Leases(namespace string) coordinationclient.LeaseInterface {
	return namedLeases{n.LeasesGetter.Leases(namespace)}
}

type namedLeases struct {
	coordinationclient.LeaseInterface
}

func (n namedLeases) Create(ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return n.Update(ctx, lease, metav1.UpdateOptions{})
}
