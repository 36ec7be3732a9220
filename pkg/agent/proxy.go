package agent

import (
	"net/http"
	"net/url"

	"k8s.io/client-go/rest"

	"culvert.dev/culvert/pkg/internal/uplink"
)

// shareProxy makes API requests read HTTPS_PROXY as the link does, unless a
// kubeconfig names a proxy. They come first, and net/http would take part of a
// malformed URL, even the user's name, for a host, and blame DNS.
func shareProxy(config *rest.Config) {
	if config.Proxy == nil {
		proxy := uplink.ProxyFromEnvironment()
		config.Proxy = func(request *http.Request) (*url.URL, error) { return proxy(request.URL) }
	}
}
