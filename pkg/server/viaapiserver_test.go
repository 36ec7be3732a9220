package server

import (
	"cmp"
	"context"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"k8s.io/client-go/rest"

	"culvert.dev/culvert/pkg/agent"
	"culvert.dev/culvert/pkg/internal/inbound"
	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/internal/transport"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

// front is a port that leads to a replica, or hangs up while it has none.
type front struct {
	address transport.Address
	to      latest.Value[*replica]
	dials   atomic.Int32
	// If lossy is set, the next connection that is carried gets a lossyWriter, and those after it go to later.
	lossy atomic.Pointer[sync.RWMutex]
	later atomic.Pointer[replica]
}

// startFront cuts its connections whenever its replica is set.
func (r *rig) startFront(to *replica) *front {
	listener := testkit.Listen(r)
	f := &front{}
	f.address, _ = linkclient.ParseAddress(listener.Addr().String())
	f.to.Set(to)
	testkit.Go(r, func(ctx context.Context) { inbound.Serve(ctx, listener, f.carry) })
	return f
}

func (f *front) carry(ctx context.Context, near net.Conn) {
	defer f.dials.Add(1)
	defer near.Close()
	to, changed := f.to.Watch()
	if to == nil {
		return
	}
	stop := f.lossy.Swap(nil)
	if stop == nil {
		to = cmp.Or(f.later.Load(), to)
	}
	far, err := net.Dial("tcp", to.address.String())
	if err != nil {
		return
	}
	defer far.Close()
	ctx, end := context.WithCancel(ctx)
	defer end()
	for from, to := range map[net.Conn]io.Writer{near: far, far: near} {
		if stop != nil {
			to = &lossyWriter{Writer: to, stop: stop}
		}
		go func() { io.Copy(to, from); end() }()
	}
	select {
	case <-ctx.Done():
	case <-changed:
	}
}

// site is node a's agent, with a link port and an apiserver to choose from.
type site struct {
	*testAgent
	port, behindAPIServer *front
	apiserver             transport.Address
	ways                  latest.Value[[]transport.Address]
}

func (r *rig) startSite(port, behindAPIServer *replica) *site {
	s := &site{port: r.startFront(port), behindAPIServer: r.startFront(behindAPIServer)}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: s.behindAPIServer.address.HostPort()})
	proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusServiceUnavailable) }
	api := httptest.NewTLSServer(proxy)
	r.Cleanup(api.Close)
	base, _ := url.Parse(api.URL)
	s.apiserver, _ = transport.ThroughAPIServer(base, "ns")
	s.ways.Set([]transport.Address{s.apiserver, s.port.address})

	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: api.Certificate().Raw})
	s.testAgent = r.startAgent("a", r.ca.Credentials(pki.Agent, "a", "uid-a"), nil, func(o *agent.Options) {
		o.Addresses = func() ([]transport.Address, error) { return s.ways.Get(), nil }
		o.Dialer = &transport.Dialer{APIServer: &rest.Config{TLSClientConfig: rest.TLSClientConfig{CAData: ca}}}
	})
	return s
}

// awaitVia waits for the first replica to hold the link, and for all to know its way.
func (r *rig) awaitVia(s *site, via string) {
	r.Helper()
	r.await("the link to go by way of the "+via, func() bool {
		s.Reconsider() // in place of the wait for the next look
		held := r.replicas[0].held(links.Node("a"))
		for _, other := range r.replicas[1:] {
			if found := other.links.Locate(links.Node("a")); len(found) == 0 || found[0].Via != via {
				return false
			}
		}
		_, err := s.Linked()
		return err == nil && held != nil && held.Via == via
	})
}

func TestALinkFollowsTheLinkPortAndKeepsItsStreams(t *testing.T) {
	r := newRig(t, "owner", "other")
	owner, other := r.replicas[0], r.replicas[1]
	s := r.startSite(nil, owner)
	r.awaitVia(s, statusapi.ViaAPIServer)
	path := r.open(other, "a", "a")

	const size = 4 << 20
	var copying sync.WaitGroup
	defer copying.Wait()
	copying.Go(func() { io.WriteString(path, strings.Repeat("x", size)) })
	s.port.to.Set(other)
	r.awaitVia(s, statusapi.ViaLinkPort)

	s.behindAPIServer.to.Set(other)
	s.port.to.Set(nil)
	r.awaitVia(s, statusapi.ViaAPIServer)
	if err := expect(path, strings.Repeat("x", size)); err != nil {
		t.Errorf("the stream did not survive: %.100v", err)
	}
}

func TestTheLinkPortComesFirstAndAWayCanBeForbidden(t *testing.T) {
	r := newRig(t, "only")
	only := r.replicas[0]
	s := r.startSite(only, only)
	r.awaitVia(s, statusapi.ViaLinkPort)
	path := r.open(only, "a", "a")

	s.ways.Set([]transport.Address{s.apiserver})
	r.awaitVia(s, statusapi.ViaAPIServer)
	s.ways.Set([]transport.Address{s.port.address})
	r.awaitVia(s, statusapi.ViaLinkPort)
	if err := echo(path); err != nil {
		t.Errorf("the stream did not survive: %v", err)
	}
}

func TestALookThatFindsAReplicaCutOffFromTheOwnerLeavesTheLinkAlone(t *testing.T) {
	r := newRig(t, "owner")
	owner := r.replicas[0]
	s := r.startSite(nil, owner)
	r.awaitVia(s, statusapi.ViaAPIServer)
	path := r.open(owner, "a", "a")

	loner := r.startReplica("loner", "--namespace=without-replicas", "--revoked-configmap=")
	s.port.to.Set(loner)
	before := s.port.dials.Load()
	r.await("two looks", func() bool {
		s.Reconsider()
		return s.port.dials.Load() > before+2
	})
	if err := echo(path); err != nil || owner.links.History("a").Handshakes != 1 || loner.sessions() > 0 {
		t.Errorf("the link was disturbed: %v, %+v", err, owner.links.History("a"))
	}
}
