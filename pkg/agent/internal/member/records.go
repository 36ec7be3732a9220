package member

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"k8s.io/client-go/util/cert"
)

const (
	// sparesKey holds the Secret's other records, as a JSON list.
	sparesKey = "spares.json"
	maxSpares = 4
)

// claim names the record that an agent works in. The Secret has one for each
// name, cluster and hub that its agents were given, so that wrong values harm no
// other. The one that linked last is first, in the Secret's own keys.
type claim struct{ owner, hashes string }

func newClaim(name, clusterID string, hashes []string) claim {
	return claim{name + "/" + clusterID, strings.Join(slices.Sorted(slices.Values(hashes)), ",")}
}

// In format 1, a record has no hashes until it has a trust bundle.
func (c claim) names(record State) bool {
	return cmp.Or(string(record[ownerKey]), c.owner) == c.owner && cmp.Or(string(record[hashesKey]), c.hashes) == c.hashes
}

// edit lets change alter the claim's record, which it returns.
func (c claim) edit(secret State, change func(State)) State {
	all, i := c.find(secret)
	change(all[i])
	all.storeIn(secret)
	return all[i]
}

// start lends the record the certificate that linked last, unless it has a newer one, or one of another hub.
func (c claim) start(secret State) State {
	last := maps.Clone(secret)
	return c.edit(secret, func(own State) {
		if len(last[certificateKey]) > 0 && bytes.Equal(last[ownerKey], own[ownerKey]) && (len(own[certificateKey]) == 0 || own.outdatedBy(last)) {
			own[certificateKey] = last[certificateKey]
		}
	})
}

// promote puts the claim's record first.
func (c claim) promote(secret State) {
	all, i := c.find(secret)
	slices.Concat(all[i:i+1], all[:i], all[i+1:]).storeIn(secret)
}

// find adds the claim's record if it is missing.
func (c claim) find(secret State) (all records, index int) {
	_ = json.Unmarshal(secret[sparesKey], &all) // Damaged spares must not hold up the first.
	all = slices.Insert(slices.DeleteFunc(all, func(r State) bool { return r == nil }), 0, maps.Clone(secret))
	delete(all[0], sparesKey)
	if index = slices.IndexFunc(all, c.names); index < 0 {
		all, index = slices.Insert(all.withRoom(), 1, State{}), 1
	}
	all[index][ownerKey], all[index][hashesKey] = []byte(c.owner), []byte(c.hashes)
	return all, index
}

// records has the spares after the first, from the newest to the oldest.
type records []State

// withRoom drops the oldest spare that no hub has both answered and certified, or else the oldest.
func (r records) withRoom() records {
	if len(r) <= maxSpares {
		return r
	}
	for i := len(r) - 1; i > 0; i-- {
		if len(r[i][infoKey]) == 0 || len(r[i][certificateKey]) == 0 {
			return slices.Delete(r, i, i+1)
		}
	}
	return r[:maxSpares]
}

func (r records) storeIn(secret State) {
	clear(secret)
	maps.Copy(secret, r[0])
	if len(r) > 1 {
		secret[sparesKey], _ = json.Marshal(r[1:]) // Bytes cannot fail.
	}
}

// outdatedBy reports whether the other's certificate is no older, and is from a CA that this record trusts.
func (s State) outdatedBy(other State) bool {
	ours, ourErr := cert.ParseCertsPEM(s[certificateKey])
	theirs, theirErr := cert.ParseCertsPEM(other[certificateKey])
	info := s.info()
	return ourErr == nil && theirErr == nil && info != nil && !theirs[0].NotBefore.Before(ours[0].NotBefore) &&
		slices.ContainsFunc(info.Trust.Roots(), func(ca *x509.Certificate) bool { return theirs[0].CheckSignatureFrom(ca) == nil })
}
