package hub

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"culvert.dev/culvert/pkg/internal/enrol"
	"culvert.dev/culvert/pkg/internal/members"
)

// join gives the name to the applicant's cluster and its token to its key, unless
// another was first, even at another replica: the write fails if the object has
// changed since the read.
func (d *Desk) join(ctx context.Context, a applicant) error {
	key, err := keyIn(a.CSR)
	if err != nil {
		return err
	}
	known, _ := d.Roster.clusters.Get(a.Member)
	if joined, err := a.joining(known, key); joined == nil {
		return err
	}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		object, err := d.Clusters.Get(ctx, a.Member, metav1.GetOptions{})
		if err != nil {
			return err
		}
		member := trim(object)
		joined, err := a.joining(member, key)
		if joined == nil {
			return err
		}
		if member.ClusterID == "" {
			if err := d.welcome(ctx, a, member); err != nil {
				return err
			}
		}
		return write(ctx, d.Clusters, a.Member, patch{Metadata: metav1.ObjectMeta{ResourceVersion: object.ResourceVersion}, Spec: joined})
	})
}

// joining returns what must be on record before key is certified, or nil if that is so already.
func (a *applicant) joining(member entry, key string) (*members.Joined, error) {
	if member.ID != a.id {
		return nil, fmt.Errorf("MemberCluster %s has just been removed", a.Member)
	}
	if why := a.fits(member); why != nil {
		return nil, why
	}
	joined := member.Joined
	usedFor, used := joined.KeyFor(a.token)
	switch {
	case !a.certified && used && usedFor != key:
		return nil, enrol.Refuse(enrol.TokenUsed, "the join token of member %s has been used for another key; %s", a.Member, members.TokenAdvice(a.Member))
	case joined.ClusterID == "":
		// If it is certified, the hub has gone back to before it joined, and has forgotten the token's use too.
		joined.Pin = a.Pin
	case a.certified || used:
		return nil, nil
	}
	if !used && a.token != "" {
		joined.UsedTokens = slices.Concat([]members.UsedToken{{SHA256: a.token, Key: key}}, joined.UsedTokens)
		joined.UsedTokens = joined.UsedTokens[:min(len(joined.UsedTokens), members.MaxUsedTokens)]
	}
	return &joined, nil
}

// welcome refuses a cluster in which the printed command was most likely run by mistake.
func (d *Desk) welcome(ctx context.Context, a applicant, member entry) error {
	const unused = "the token is still good for the cluster that was meant"
	if other, ok := d.Roster.nameOf(a.ClusterID); ok && other != a.Member {
		return enrol.Refuse(enrol.WrongCluster, `this cluster is already member %s; set name=%[1]s again or, to rename it, `+
			`run "kubectl culvert cluster remove %[1]s" in the hub; %s`, other, unused)
	}
	if d.ownID.Get() == "" {
		system, err := d.Namespaces.Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("reading the hub's own ID: %w", err)
		}
		d.ownID.Set(string(system.UID))
	}
	if a.ClusterID == d.ownID.Get() && !member.Self {
		return enrol.Refuse(enrol.WrongCluster, `this cluster is the hub itself; uninstall the chart here, or remove member %s and `+
			`run "kubectl culvert cluster add %[1]s --self"; %s`, a.Member, unused)
	}
	return nil
}

// keyIn returns the hash of a CSR's public key. The signer checks the rest.
func keyIn(csr string) (string, error) {
	if block, _ := pem.Decode([]byte(csr)); block != nil {
		if content, err := x509.ParseCertificateRequest(block.Bytes); err == nil {
			return fmt.Sprintf("%x", sha256.Sum256(content.RawSubjectPublicKeyInfo)), nil
		}
	}
	return "", enrol.Refuse(enrol.Denied, "the CSR is not a certificate request in PEM")
}

// patch sets the spec or the status, if the object still has what Metadata holds.
type patch struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Spec     *members.Joined   `json:"spec,omitempty"`
	Status   *members.Status   `json:"status,omitempty"`
}

func write(ctx context.Context, clusters Clusters, name string, p patch) error {
	text, err := json.Marshal(p)
	if err != nil {
		return err
	}
	var subresource []string
	if p.Status != nil {
		subresource = []string{"status"}
	}
	_, err = clusters.Patch(ctx, name, types.MergePatchType, text, metav1.PatchOptions{}, subresource...)
	return err
}
