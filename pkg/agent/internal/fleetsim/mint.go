package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/keyutil"

	"culvert.dev/culvert/pkg/internal/pki"
)

// mint writes the state that an agent has once it has enrolled. That spares a
// large fleet the minutes that its CSRs would take.
type mint struct {
	adminConfig, agentConfig, dir string

	// Set by load.
	ca          tls.Certificate
	agentClient kubernetes.Interface
}

func (m *mint) load(ctx context.Context) error {
	admin, err := newClient(m.adminConfig)
	if err != nil {
		return err
	}
	secret, err := admin.CoreV1().Secrets(namespace).Get(ctx, "culvert-ca", metav1.GetOptions{})
	if err != nil {
		return err
	}
	if m.ca, err = tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey]); err != nil {
		return fmt.Errorf("reading the CA: %w", err)
	}
	info, err := admin.CoreV1().ConfigMaps(namespace).Get(ctx, pki.InfoName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	parsed, err := pki.ParseInfo(info.Data)
	if err != nil {
		return err
	}
	if err := pki.SaveInfo(m.dir, parsed); err != nil {
		return err
	}
	m.agentClient, err = newClient(m.agentConfig)
	return err
}

// issue replaces the certificate in the state directory. Agents can share that,
// since each reads it only as it starts.
func (m *mint) issue(n node) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	identity := pki.Identity{Role: pki.Agent, Name: n.Name, NodeUID: n.UID, Expires: time.Now().AddDate(0, 0, 30)}
	der, err := x509.CreateCertificate(rand.Reader, identity.Template(time.Now().Add(-time.Minute)), m.ca.Leaf, key.Public(), m.ca.PrivateKey)
	if err != nil {
		return err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(m.dir, "agent.pem"), append(pki.EncodePEM(&x509.Certificate{Raw: der}), keyPEM...), 0o600)
}
