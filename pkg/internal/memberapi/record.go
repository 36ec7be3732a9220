package memberapi

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// JoinRecord says which member a token, or a cluster, has gone to. It is named
// after that, so the apiserver lets only one be first, and it outlives the member.
type JoinRecord struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec Join `json:"spec"`
}

// Join names a member, and gives its ID.
type Join struct {
	Member string `json:"member"`
	ID     string `json:"id"`
	// Key is the hash of the one key that a token may certify.
	Key string `json:"key,omitempty"`
}

// TokenRecord names the record of the token with this hash.
func TokenRecord(hash string) string { return "token-" + hash }

// ClusterRecord names the record of the cluster with this ID.
func ClusterRecord(clusterID string) string { return "cluster-" + clusterID }

// DeepCopyObject implements runtime.Object.
func (r *JoinRecord) DeepCopyObject() runtime.Object {
	clone := *r
	r.DeepCopyInto(&clone.ObjectMeta)
	return &clone
}
