package node

import (
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"culvert.dev/culvert/test/testkit"
)

func TestRequestsGoToWhicheverAddressAnswers(t *testing.T) {
	start := func(name string) *httptest.Server {
		api := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { answerAs(w, name) }))
		t.Cleanup(api.Close)
		return api
	}
	joined, service, dir := start("joined"), start("service"), t.TempDir()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: service.Certificate().Raw})
	ask := asker(t, &rest.Config{Host: service.URL, TLSClientConfig: rest.TLSClientConfig{CAData: ca}}, dir)

	if got := ask(); got != "service" {
		t.Errorf("with no address mounted: %s", got)
	}
	testkit.Check(t, os.WriteFile(filepath.Join(dir, "address"), []byte(joined.URL+"\r\n"), 0o600))
	if got := ask(); got != "joined" {
		t.Errorf("with both: %s", got)
	}
	joined.Close()
	if first, second := ask(), ask(); second != "service" {
		t.Errorf("with the first one gone: %s, and then %s", first, second)
	}
	service.Close()
	ask()
	if got := ask(); !strings.Contains(got, joined.Listener.Addr().String()) || !strings.Contains(got, service.Listener.Addr().String()) {
		t.Errorf("with neither, the error does not name both: %s", got)
	}
}

// net/http would take part of a malformed URL, even the user's name, for a host, and blame DNS.
func TestRequestsReadTheProxyAsTheLinkDoes(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://account:123#secret@proxy.example")
	t.Setenv("NO_PROXY", "")
	t.Setenv("no_proxy", "")
	got := asker(t, &rest.Config{Host: "https://api.example:6443"}, "")()
	if !strings.Contains(got, "(HTTPS_PROXY) is not valid") || strings.Contains(got, "account") {
		t.Errorf("got %s", got)
	}
}

func answerAs(w http.ResponseWriter, name string) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"metadata": {"name": %q}}`, name)
}

// asker returns a function that gives the name in the answer to a request, or its error.
func asker(t *testing.T, config *rest.Config, dir string) func() string {
	access, err := NewAPIServer(config, nil, dir, "ns")
	testkit.Check(t, err)
	client, err := access.Client()
	testkit.Check(t, err)
	return func() string {
		answer, err := client.Events("ns").Update(t.Context(), &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: "who"}}, metav1.UpdateOptions{})
		if err != nil {
			return err.Error()
		}
		return answer.Name
	}
}
