package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/kube"
	"culvert.dev/culvert/pkg/internal/transport"
)

// apiDialTimeout is shorter than any request's, so that an error names each address.
const apiDialTimeout = 8 * time.Second

// APIServer is a node's way to the apiserver, for its requests and for a link
// that cannot reach the link port. It is safe for concurrent use.
//
// A pod knows two addresses: the one that nodes join by, and the kubernetes
// Service. Some sites reach only the first and some only the second, so it uses
// whichever shows the cluster's certificate first, for as long as that works.
type APIServer struct {
	// Dialer reaches the servers too.
	Dialer *transport.Dialer

	configured transport.Address
	namespace  string
	mountDir   string

	mu      sync.Mutex
	working transport.Address   // the candidate that answered last, or zero
	among   []transport.Address // the candidates at that time
}

// NewAPIServer uses config's address and credentials. dir, unless empty, is where
// ConfigMap culvert-apiserver is mounted, whose address is tried first.
func NewAPIServer(config *rest.Config, resolver *transport.Resolver, dir, namespace string) (*APIServer, error) {
	base, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, fmt.Errorf("the apiserver's address: %w", err)
	}
	configured, err := transport.ThroughAPIServer(base, namespace)
	if err != nil {
		return nil, fmt.Errorf("the apiserver's address: %w", err)
	}
	dialer := &transport.Dialer{Proxy: transport.ProxyFromEnvironment(), APIServer: config, Resolver: resolver}
	a := &APIServer{Dialer: dialer, configured: configured, namespace: namespace, mountDir: dir}
	if dir != "" {
		dialer.VerifyAPIServer = a.refuseKubelets
	}
	return a, nil
}

// MountedAPIServer returns the address in dir, or nil. The server has checked its form.
func MountedAPIServer(dir string) *url.URL {
	if dir == "" {
		return nil
	}
	text, _ := os.ReadFile(filepath.Join(dir, kube.APIServerKey))
	address, _ := kube.APIServerURL(string(text))
	return address
}

func (a *APIServer) candidates() []transport.Address {
	if mounted := MountedAPIServer(a.mountDir); mounted != nil {
		if joined, err := transport.ThroughAPIServer(mounted, a.namespace); err == nil {
			return slices.Compact([]transport.Address{joined, a.configured})
		}
	}
	return []transport.Address{a.configured}
}

// LinkAddresses returns the addresses of a link through the apiserver, the likelier first.
func (a *APIServer) LinkAddresses() []transport.Address {
	candidates := a.candidates()
	if working, ok := a.known(candidates); ok && working != candidates[0] {
		slices.Reverse(candidates)
	}
	return candidates
}

func (a *APIServer) known(candidates []transport.Address) (transport.Address, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.working, slices.Equal(a.among, candidates)
}

func (a *APIServer) remember(working transport.Address, among []transport.Address) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.working, a.among = working, among
}

// choose returns the address for a request.
func (a *APIServer) choose(ctx context.Context) (transport.Address, error) {
	candidates := a.candidates()
	if len(candidates) == 1 {
		return candidates[0], nil
	}
	if working, ok := a.known(candidates); ok {
		return working, nil
	}
	ctx, cancel := context.WithTimeout(ctx, apiDialTimeout)
	defer cancel()
	winner, failed := transport.Race(ctx, candidates, transport.Every[transport.Address](transport.HeadStart), a.Dialer.Verify)
	if winner == nil {
		slices.SortFunc(failed, func(x, y transport.Outcome[transport.Address, net.Conn]) int {
			return strings.Compare(x.To.Host, y.To.Host)
		})
		return transport.Address{}, fmt.Errorf("%s: %w; %s: %w", failed[0].To, failed[0].Err, failed[1].To, failed[1].Err)
	}
	_ = winner.Conn.Close()
	a.remember(winner.To, candidates)
	klog.FromContext(ctx).Info("Found the apiserver", "address", winner.To.HostPort())
	return winner.To, nil
}

// Client returns a client that reaches the apiserver as the link reaches a server.
func (a *APIServer) Client() (*kube.Client, error) {
	config := rest.CopyConfig(a.Dialer.APIServer)
	config.Wrap(newIdleCloser)
	if a.mountDir != "" {
		config.Host = "https://apiserver" // A placeholder, which errors quote beside the address that failed.
		config.Wrap(func(next http.RoundTripper) http.RoundTripper { return chooser{a, next} })
	}
	// A kubeconfig's own proxy may be of a kind that only net/http knows.
	if config.Proxy == nil && rest.IsConfigTransportTLS(*config) {
		config.Proxy, config.Dial = http.ProxyURL(nil), a.dial
	}
	return kube.NewClient(config)
}

func (a *APIServer) dial(ctx context.Context, _, hostPort string) (net.Conn, error) {
	address, err := transport.ParseAddress(hostPort, 0)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, apiDialTimeout)
	defer cancel()
	return a.Dialer.Dial(ctx, address)
}

// chooser sends each request to the address that works.
type chooser struct {
	apiServer *APIServer
	next      http.RoundTripper
}

func (c chooser) RoundTrip(request *http.Request) (*http.Response, error) {
	address, err := c.apiServer.choose(request.Context())
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, err
	}
	request = request.Clone(c.apiServer.withKubeletCheck(request.Context()))
	request.URL.Host, request.Host = address.HostPort(), ""
	response, err := c.next.RoundTrip(request)
	if err != nil && !errors.Is(err, context.Canceled) {
		c.apiServer.remember(transport.Address{}, nil)
	}
	return response, err
}

// WrappedRoundTripper lets client-go find the transport beneath.
func (c chooser) WrappedRoundTripper() http.RoundTripper { return c.next }
