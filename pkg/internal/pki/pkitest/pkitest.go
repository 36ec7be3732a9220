// Package pkitest issues Culvert certificates in memory, for tests that need
// real TLS but no apiserver.
package pkitest

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/pki"
)

// Lifetime is that of the certificates in Credentials.
const Lifetime = 24 * time.Hour

// CA is a throwaway certificate authority.
type CA struct {
	Certificate *x509.Certificate

	t   testing.TB
	key *ecdsa.PrivateKey
}

// New returns a CA that no other trusts.
func New(t testing.TB) *CA {
	t.Helper()
	ca := &CA{t: t, key: newKey(t)}
	ca.Certificate = &x509.Certificate{
		Subject:               pkix.Name{CommonName: "test CA " + rand.Text()[:6]},
		NotBefore:             time.Now().Add(-Lifetime),
		NotAfter:              time.Now().AddDate(20, 0, 0),
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign,
	}
	ca.Certificate = ca.Sign(ca.Certificate, ca.key.Public())
	return ca
}

// Trust trusts this CA alone.
func (ca *CA) Trust() *pki.Trust {
	return pki.NewTrust([]*x509.Certificate{ca.Certificate}, ca.Certificate, Lifetime)
}

// Sign issues any certificate.
func (ca *CA) Sign(template *x509.Certificate, key crypto.PublicKey) *x509.Certificate {
	ca.t.Helper()
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Certificate, key, ca.key)
	if err != nil {
		ca.t.Fatalf("sign a certificate: %v", err)
	}
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		ca.t.Fatalf("parse a new certificate: %v", err)
	}
	return certificate
}

// Issue signs template for a new key. See pki.Identity's Template.
func (ca *CA) Issue(template *x509.Certificate) *tls.Certificate {
	ca.t.Helper()
	key := newKey(ca.t)
	leaf := ca.Sign(template, key.Public())
	return &tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key, Leaf: leaf}
}

// Credentials returns a new certificate, with trust in this CA.
func (ca *CA) Credentials(role pki.Role, name, nodeUID string) pki.Credentials {
	ca.t.Helper()
	identity := pki.Identity{Role: role, Name: name, NodeUID: nodeUID, Expires: time.Now().Add(Lifetime)}
	return Fixed(ca.Issue(identity.Template(time.Now().Add(-time.Minute))), ca.Trust())
}

// Fixed returns credentials that never change.
func Fixed(certificate *tls.Certificate, trust *pki.Trust) pki.Credentials {
	return fixed{certificate, trust}
}

type fixed struct {
	certificate *tls.Certificate
	trust       *pki.Trust
}

func (f fixed) Current() *tls.Certificate { return f.certificate }
func (f fixed) Trust() *pki.Trust         { return f.trust }

func newKey(t testing.TB) *ecdsa.PrivateKey {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatalf("generate a key: %v", err)
	}
	return key
}
