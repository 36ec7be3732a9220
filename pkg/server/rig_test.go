package server

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spf13/pflag"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"

	"culvert.dev/culvert/pkg/agent"
	"culvert.dev/culvert/pkg/internal/handover"
	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/memberapi"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/pki/pkitest"
	"culvert.dev/culvert/pkg/internal/transport"
	"culvert.dev/culvert/pkg/server/internal/access"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/door"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/pkg/server/internal/proxy"
	"culvert.dev/culvert/test/testkit"
)

const kubeletPort, exporterPort = 10250, 9100

// These give a source 4 streams of a link and 36 places, and all together 9 and 42.
const sharedStreams, sharedPlaces = 12, 48

// rig runs real servers and agents over loopback, with a fake apiserver and a CA of its own.
type rig struct {
	*testing.T
	ca       *pkitest.CA
	api      *fake.Clientset
	replicas []*replica
}

type replica struct {
	*server
	address  netip.AddrPort // of the link port
	identity *fakeIdentity
	members  fakeMembers
	host     string
	stop     func()
}

// newRig starts a replica for each name, with edge nodes a and b, and node
// "stolen" revoked. It returns once the replicas have found each other.
func newRig(t *testing.T, names ...string) *rig {
	r := &rig{T: t, ca: pkitest.New(t), api: newAPI()}
	r.setNodes(edge("a", "192.168.1.1"), edge("b", "192.168.1.2"), edge("stolen", "192.168.1.3"))
	r.revoke("")
	for _, name := range names {
		r.addReplica(name)
	}
	return r
}

// addReplica returns once the new replica and the others have found each other.
func (r *rig) addReplica(name string, flags ...string) *replica {
	p := r.startReplica(name, flags...)
	r.replicas = append(r.replicas, p)
	testkit.Check(r, r.api.Tracker().Add(&discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: p.links.ID(), Labels: map[string]string{discoveryv1.LabelServiceName: cluster.LinkService}},
		Ports:      []discoveryv1.EndpointPort{{Name: new(cluster.LinkPort), Port: new(int32(p.address.Port()))}},
		Endpoints:  []discoveryv1.Endpoint{{Addresses: []string{"127.0.0.1"}, NodeName: new(name)}},
	}))
	for _, each := range r.replicas {
		r.await("the replicas to link", func() bool { return len(each.links.Serving()) == len(r.replicas)-1 })
	}
	return p
}

// startReplica returns once the replica is ready. Other replicas do not know of it.
func (r *rig) startReplica(name string, flags ...string) *replica {
	p := r.launchReplica(name, flags...)
	r.await(name+" to be ready", func() bool { return p.ready() == nil && p.server.members.Ready() == nil })
	return p
}

func (r *rig) launchReplica(name string, flags ...string) *replica {
	return r.launchOn(rand.Text(), name, flags...)
}

// launchOn starts a process on a host, where it stands by if another runs.
func (r *rig) launchOn(host, name string, flags ...string) *replica {
	portsDir := r.TempDir()
	for key, value := range map[string]string{"http-proxy-ports": "9100", "connect-ports": "22"} {
		testkit.Check(r, os.WriteFile(filepath.Join(portsDir, key), []byte(value), 0o600))
	}
	o, set := newOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
	o.addFlags(set)
	testkit.Check(r, set.Parse(append([]string{
		"--node-name", name, "--bind-address=127.0.0.1", "--intercept=false", "--dns=false", "--members", "--revoked-nodes=stolen",
		"--ports-dir", portsDir, "--intercept-ports=9100", "--max-streams-per-link", strconv.Itoa(sharedStreams),
		"--revoked-configmap", revokedList, "--handshake-timeout=1m", "--shutdown-grace=0", "--rebalance-after=0",
	}, flags...)))
	parsed := testkit.Must(o.validate())

	// No flag gives these: few places, tunnel addresses without the host's rules, and any free port.
	parsed.plan.Places = sharedPlaces
	parsed.tunnelRanges = []netip.Prefix{netip.MustParsePrefix(cluster.DefaultNodeRange4)}
	for _, port := range o.ports() {
		port.number = 0
	}
	opened := testkit.Must(o.open(r.Context(), handover.New(pki.Server, host, name)))
	p := &replica{
		host:     host,
		identity: newIdentity(r.ca.Credentials(pki.Server, name, "")),
		members:  fakeMembers{events: watch.NewRaceFreeFake()},
	}
	if opened.listening {
		p.address = opened.tcp[&o.link].Addr().(*net.TCPAddr).AddrPort()
	}

	p.server = testkit.Must(newServer(r.Context(), o, parsed, dependencies{
		identity: p.identity, memberClusters: p.members,
		client: r.api, reviewClient: r.api, signingClient: r.api, joinClient: r.api, conditionClient: r.api,
	}, opened))
	p.stop = testkit.Go(r, func(ctx context.Context) {
		defer opened.close()
		if err := p.run(ctx); err != nil {
			r.Error(err)
		}
	})
	return p
}

func (r *rig) await(what string, done func() bool) {
	r.Helper()
	testkit.Await(r, what, done)
}

// held returns the link of a peer's that this very replica holds, or nil.
func (p *replica) held(peer links.Peer) *links.Location {
	for _, location := range p.links.Locate(peer) {
		if location.Replica == "" {
			return &location
		}
	}
	return nil
}

// sessions counts the agents' sessions at this replica, even suspended ones.
func (p *replica) sessions() int {
	held, _ := p.links.Count()
	return held
}

type testAgent struct {
	*agent.Agent
	identity *fakeIdentity
	target   latest.Value[*replica]
	// mute keeps it from answering opens.
	mute atomic.Bool
}

// startAgent runs an agent whose streams say its name and then echo.
func (r *rig) startAgent(name string, credentials pki.Credentials, at *replica, adjust ...func(*agent.Options)) *testAgent {
	a := &testAgent{identity: newIdentity(credentials)}
	a.target.Set(at)
	options := agent.Options{
		Identity: a.identity,
		Addresses: func() ([]transport.Address, error) {
			address, err := linkclient.ParseAddress(a.target.Get().address.String())
			return []transport.Address{address}, err
		},
		MaxRetry: 200 * time.Millisecond,
		Dial: func(ctx context.Context, target link.Target) (net.Conn, error) {
			if a.mute.Load() {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			near, far := net.Pipe()
			go func() {
				defer far.Close()
				io.WriteString(far, name+target.Meta[memberapi.ServiceKey])
				io.Copy(far, far)
			}()
			return near, nil
		},
	}
	for _, each := range adjust {
		each(&options)
	}
	a.Agent = agent.New(options)
	testkit.Go(r, a.Run)
	return a
}

// awaitKnown waits until a is linked, and every replica knows of so many of the peer's links.
func (r *rig) awaitKnown(a *testAgent, peer links.Peer, count int) {
	r.Helper()
	for _, each := range r.replicas {
		r.await(peer.Name+" to be known at "+each.nodeName, func() bool {
			_, err := a.Linked()
			return err == nil && len(each.links.Locate(peer)) >= count
		})
	}
}

func (r *rig) linkAgent(name string, at *replica) *testAgent {
	a := r.startAgent(name, r.ca.Credentials(pki.Agent, name, "uid-"+name), at)
	r.awaitKnown(a, links.Node(name), 1)
	r.await(name+" to be held", func() bool { return at.held(links.Node(name)) != nil })
	return a
}

// request is what a door would ask of the proxy for a caller on the server's own host.
func request(kind door.Kind, host string, port uint16) proxy.Request {
	request, why := kind.Request(hostPort(host, port))
	if why != nil {
		panic(why)
	}
	request.Standing = access.OwnHost
	return request
}

func (r *rig) tryOpen(at *replica, request proxy.Request) (proxy.Path, error) {
	path, err := at.proxy.Open(r.Context(), request)
	if err != nil {
		return nil, err
	}
	r.Cleanup(func() { path.Close() })
	return path, path.Ready(r.Context())
}

// open connects to host's kubelet, and checks that the wanted node answers.
func (r *rig) open(at *replica, host, want string) proxy.Path {
	r.Helper()
	path, err := r.tryOpen(at, request(door.Connect, host, kubeletPort))
	if err == nil {
		err = expect(path, want)
	}
	if err != nil {
		r.Fatalf("%s through %s: %v", host, at.nodeName, err)
	}
	return path
}

func expect(from io.Reader, want string) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(from, got); err != nil {
		return err
	}
	if string(got) != want {
		return errors.New("read " + string(got) + ", want " + want)
	}
	return nil
}

func echo(path io.ReadWriter) error {
	if _, err := io.WriteString(path, "ping"); err != nil {
		return err
	}
	return expect(path, "ping")
}
