package node

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/pki/pkitest"
	"culvert.dev/culvert/test/testkit"
)

func TestNoRequestGoesToAKubeletAtTheMountedAddress(t *testing.T) {
	ca, dir := pkitest.New(t), t.TempDir()
	certificate := func(organization string) *tls.Certificate {
		return ca.Issue(&x509.Certificate{
			Subject: pkix.Name{Organization: []string{organization}}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour),
		})
	}
	var shown atomic.Pointer[tls.Certificate]
	var requests atomic.Int32
	host := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.Header().Set("Connection", "close")
		answerAs(w, "served")
	}))
	host.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: []tls.Certificate{*shown.Load()}}, nil
	}}
	host.StartTLS()
	defer host.Close()
	testkit.Check(t, os.WriteFile(filepath.Join(dir, "address"), []byte(host.URL), 0o600))
	trust := rest.TLSClientConfig{CAData: pki.EncodePEM(ca.Certificate)}
	ask := asker(t, &rest.Config{Host: strings.Replace(host.URL, "127.0.0.1", "127.0.0.2", 1), TLSClientConfig: trust}, dir)

	shown.Store(certificate("apiservers"))
	if got := ask(); got != "served" {
		t.Fatalf("an apiserver: %s", got)
	}
	shown.Store(certificate("system:nodes"))
	if chosen, anew := ask(), ask(); requests.Load() != 1 || !strings.Contains(anew, "no apiserver") {
		t.Errorf("a kubelet got %d requests; the errors were %s, and then %s", requests.Load()-1, chosen, anew)
	}
	if got := asker(t, &rest.Config{Host: host.URL, TLSClientConfig: trust}, dir)(); got != "served" {
		t.Errorf("YurtHub, at the configured address: %s", got)
	}
}
