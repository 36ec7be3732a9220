// Package hub is the server's side of member clusters: which there are, how
// they join, and what their status says. Their links and streams take the same
// way as a node's.
package hub

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/cert"

	"culvert.dev/culvert/pkg/internal/kube"
	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/members"
	"culvert.dev/culvert/pkg/internal/pki"
)

// recheckPause merges a burst of changes into few rechecks of every link.
const recheckPause = 100 * time.Millisecond

// Roster follows the MemberClusters and their join tokens, so that no stranger
// can make the server call the apiserver.
type Roster struct {
	namespace string
	bell      latest.Bell
	clusters  *kube.Mirror[entry]
	tokens    *kube.Mirror[members.Token]
}

// entry is a trimmed MemberCluster. One that is being deleted has no uid.
type entry struct {
	uid       string
	clusterID string
	cas       []string // fingerprints
	observed  members.Observed
}

func trim(m *members.MemberCluster) entry {
	if m.DeletionTimestamp != nil {
		return entry{}
	}
	return entry{string(m.UID), m.Status.ClusterID, fingerprints(m.Status.CertificateAuthority), m.Status.Observed}
}

func fingerprints(bundle string) (all []string) {
	cas, _ := cert.ParseCertsPEM([]byte(bundle)) // A damaged bundle matches nothing.
	for _, ca := range cas {
		all = append(all, pki.Fingerprint(ca))
	}
	return all
}

// NewRoster returns a roster that is empty until it runs.
func NewRoster(clusters kube.Lister[*members.MemberClusterList], secrets corev1client.SecretsGetter, namespace string) *Roster {
	r := &Roster{namespace: namespace, bell: latest.NewBell()}
	r.clusters = kube.NewMirror(clusters, kube.Selection{}, trim, func(string) { r.bell.Ring() })
	r.clusters.Quiet = func(old, current entry) bool { return old.uid == current.uid }
	r.tokens = kube.NewMirror(secrets.Secrets(namespace), kube.Selection{Fields: "type=" + string(members.TokenType)},
		members.ReadToken, func(string) {})
	return r
}

// Run keeps the roster current until ctx ends. It calls changed after members came or went.
func (r *Roster) Run(ctx context.Context, changed func()) {
	var mirrors sync.WaitGroup
	defer mirrors.Wait()
	mirrors.Go(func() { r.clusters.Run(ctx) })
	mirrors.Go(func() { r.tokens.Run(ctx) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.bell:
			changed()
			time.Sleep(recheckPause)
		}
	}
}

// Ready returns nil once the roster is complete.
func (r *Roster) Ready() error {
	if !r.clusters.HasSynced() || !r.tokens.HasSynced() {
		return errors.New("the server has not yet read the MemberClusters and their tokens; if that lasts, its log says why")
	}
	return nil
}

// UID returns the UID of the MemberCluster of that name, if one exists.
func (r *Roster) UID(name string) (string, bool) {
	member, _ := r.clusters.Get(name)
	return member.uid, member.uid != ""
}

// Names returns the members, in no order.
func (r *Roster) Names() (names []string) {
	for name, member := range r.clusters.Snapshot() {
		if member.uid != "" {
			names = append(names, name)
		}
	}
	return names
}

func (r *Roster) token(member string) (members.Token, bool) {
	return r.tokens.Get(r.namespace + "/" + members.TokenSecret(member))
}
