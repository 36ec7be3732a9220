package agent

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
)

func TestAPIRequestsReadTheProxyAsTheLinkDoes(t *testing.T) {
	t.Setenv("NO_PROXY", "192.0.2.0/24")
	for _, tc := range []struct{ setting, apiServer, want string }{
		{"proxy.example:3128", "api.example:6443", "http://proxy.example:3128"},
		{"proxy.example:3128", "192.0.2.1:6443", "<nil> <nil>"},
		{"http://account:123#secret@proxy.example", "api.example:6443", "(HTTPS_PROXY) is not valid"},
	} {
		t.Setenv("HTTPS_PROXY", tc.setting)
		config := &rest.Config{}
		shareProxy(config)
		got := fmt.Sprintln(config.Proxy(httptest.NewRequest(http.MethodGet, "https://"+tc.apiServer+"/api", nil)))
		if !strings.Contains(got, tc.want) || strings.Contains(got, "account") {
			t.Errorf("%s through %s: got %s, want %s", tc.apiServer, tc.setting, got, tc.want)
		}
	}
}
