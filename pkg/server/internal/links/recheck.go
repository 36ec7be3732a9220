package links

import (
	"crypto/x509"
	"fmt"
	"slices"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/protocol"
)

// objection says why an identity may not hold a link, if it may not.
func (r *Registry) objection(identity pki.Identity) *link.Error {
	switch identity.Role {
	case pki.Agent:
		return r.nodeObjection(identity)
	case pki.Member:
		return r.memberObjection(identity)
	}
	return nil // A replica needs only its certificate.
}

func (r *Registry) nodeObjection(identity pki.Identity) *link.Error {
	switch uid, exists := r.options.Cluster.NodeUID(identity.Name); {
	case r.options.Cluster.Revoked(identity.Name):
		return &link.Error{Code: link.CodeForbidden, Message: fmt.Sprintf("node %s is revoked; to let it link, take it off the chart's certificates.revokedNodes", identity.Name)}
	case !exists:
		return &link.Error{Code: link.CodeForbidden, Message: fmt.Sprintf("there is no Node named %s; restart its kubelet to register it again", identity.Name)}
	case uid != identity.NodeUID:
		return &link.Error{Code: protocol.CodeStaleIdentity, Message: "the certificate belongs to an earlier Node named " + identity.Name}
	}
	return nil
}

func (r *Registry) memberObjection(identity pki.Identity) *link.Error {
	members := r.options.Members
	if members == nil {
		return &link.Error{Code: link.CodeForbidden, Message: "this hub takes no member clusters; set its chart's members.enabled"}
	}
	switch uid, exists := members.JoinedID(identity.Name); {
	case !exists && members.Ready() != nil:
		return &link.Error{Code: link.CodeShutdown, Message: "this replica takes no member yet: it is reading the MemberClusters"}
	case !exists:
		return &link.Error{Code: link.CodeForbidden, Message: fmt.Sprintf(`member %s was removed; to join again, run "kubectl culvert cluster add %[1]s" in the hub`, identity.Name)}
	case uid == "": // The renewal that this brings on pins the cluster again, if the hub has only forgotten it.
		return &link.Error{Code: protocol.CodeStaleIdentity, Message: "the hub has no record of a cluster that joined as " + identity.Name}
	case uid != identity.NodeUID:
		return &link.Error{Code: protocol.CodeStaleIdentity, Message: "the certificate belongs to an earlier MemberCluster named " + identity.Name}
	}
	return nil
}

// Recheck ends the links of Nodes, and of members, that were deleted, replaced or revoked.
func (r *Registry) Recheck() {
	for _, e := range r.agents() {
		if why := r.objection(e.identity); why != nil {
			e.session.Close(why)
		}
	}
	r.forgetDeleted()
}

// SetInfo takes a new ConfigMap culvert-info, whose trust bundle the identity must
// already hold. It tells every peer, and ends the links whose CA has left the bundle.
func (r *Registry) SetInfo(info *pki.Info) {
	old := r.info.Swap(info)
	for _, replica := range r.mesh.replicas.Get() {
		replica.client.Reconsider()
	}
	r.greetAll()
	if old != nil && droppedRoot(old.Trust, info.Trust) {
		for _, e := range r.entries(pki.Agent, pki.Member, pki.Server) {
			_ = r.recheckTrust(e)
		}
	}
}

// Info returns what SetInfo was last given, or nil.
func (r *Registry) Info() *pki.Info { return r.info.Load() }

func droppedRoot(old, current *pki.Trust) bool {
	return slices.ContainsFunc(old.Roots(), func(root *x509.Certificate) bool {
		return !slices.ContainsFunc(current.Roots(), root.Equal)
	})
}

// recheckTrust ends a link whose certificate the bundle no longer vouches for, and says why.
func (r *Registry) recheckTrust(e *entry) *link.Error {
	if e.chain == nil {
		return nil
	}
	err := r.options.Identity.Trust().Verify(e.chain, e.id.Role)
	if err == nil || r.get(e.id) != e { // A later handshake may have shown a new certificate.
		return nil
	}
	why := &link.Error{Code: protocol.CodeStaleIdentity, Message: "the " + e.noun() + "'s certificate is no longer trusted: " + err.Error()}
	e.session.Close(why)
	return why
}

// recheckMoved ends a silent session whose agent has started another elsewhere.
// Nobody will resume it, and callers' pooled connections would hang on it.
func (r *Registry) recheckMoved(id id) {
	e := r.get(id)
	if e == nil || !r.linkedElsewhere(id).After(e.since) {
		return
	}
	if e.session.State() == link.Connected {
		// The news may be old, or the agent be finishing its streams here. If it stays silent, this is called again.
		e.session.Ping()
		return
	}
	e.session.Close(&link.Error{Code: link.CodeReplaced, Message: "the agent has linked to another replica"})
}
