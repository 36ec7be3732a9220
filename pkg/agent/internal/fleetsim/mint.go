package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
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
	info        []byte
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
	if m.info, err = json.Marshal(info.Data); err != nil {
		return err
	}
	m.agentClient, err = newClient(m.agentConfig)
	return err
}

// issue returns the state directory that it made.
func (m *mint) issue(n node) (string, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", err
	}
	identity := pki.Identity{Role: pki.Agent, Name: n.Name, NodeUID: n.UID, Expires: time.Now().AddDate(0, 0, 30)}
	der, err := x509.CreateCertificate(rand.Reader, identity.Template(time.Now().Add(-time.Minute)), m.ca.Leaf, key.Public(), m.ca.PrivateKey)
	if err != nil {
		return "", err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(m.dir, n.Name)
	return dir, errors.Join(
		os.MkdirAll(dir, 0o700),
		os.WriteFile(filepath.Join(dir, "agent.pem"), append(pki.EncodePEM(&x509.Certificate{Raw: der}), keyPEM...), 0o600),
		os.WriteFile(filepath.Join(dir, "info.json"), m.info, 0o600))
}
