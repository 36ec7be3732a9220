package linkclient

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"
	"time"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/internal/transport"
	"culvert.dev/culvert/pkg/internal/version"
)

const handshakeTimeout = 10 * time.Second

// DefaultPort is the link port, and the port of an address that names none.
const DefaultPort = 10262

// ParseAddress reads a server's address.
func ParseAddress(text string) (transport.Address, error) {
	return transport.ParseAddress(text, DefaultPort)
}

// errRecovered ends an attempt because the doubted connection proved alive, or its server wants to keep it after all.
var errRecovered = errors.New("the link recovered")

// connect tries each address once. It resumes the old session, unless the
// purpose is to leave it.
func (c *Client) connect(ctx context.Context, old *connection, s situation) (*connection, error) {
	addresses, _, err := c.prerequisites()
	if err != nil {
		return nil, err
	}
	c.updatePaths(addresses, old, s)
	order := c.dialOrder(addresses, old, s)
	if old != nil && (s.need == needMove || old.session.State() == link.Closed) {
		old = nil
	}

	patience := newPatience(time.Now(), c.schedule.since, old, s)
	var fresh *connection
	failures := order.try(ctx, func(address transport.Address, conn net.Conn) (err error) {
		if s.need == needLink && old != nil && old.session.State() == link.Connected || s.need == needMove && !c.askedToMove() {
			_ = conn.Close()
			return nil
		}
		for {
			fresh, err = c.handshake(ctx, address, conn, old, s.need, patience)
			// The loop ends, since a path stops padding after a few losses.
			if c.paths[address].failed(err); !errors.Is(err, errPaddingLost) {
				return err
			}
			if conn, err = order.dial(ctx, address); err != nil {
				return err
			}
		}
	})
	switch {
	case failures != nil:
		return nil, c.withAPIServerFailures(failures, order, s)
	case fresh == nil:
		return nil, errRecovered
	}
	return fresh, nil
}

func (c *Client) askedToMove() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.current.greeting.Draining
}

// prerequisites returns the servers and the certificate to show them, or what is missing.
func (c *Client) prerequisites() ([]transport.Address, *tls.Certificate, error) {
	// Without addresses there is no trust bundle either: the cause comes first.
	addresses, err := c.options.Addresses()
	if err != nil {
		return nil, nil, err
	}
	ours := c.options.Identity.Current()
	if ours == nil {
		return nil, nil, cmp.Or(c.options.Identity.Waiting(), errors.New("no certificate yet"))
	}
	return addresses, ours, nil
}

// updatePaths keeps what is known of the path to each of the addresses, and forgets the rest.
func (c *Client) updatePaths(addresses []transport.Address, old *connection, s situation) {
	if old != nil && c.paths[old.address] != nil {
		c.paths[old.address].reconsider(time.Now(), c.schedule.linkedAt, s)
	}
	known := c.paths
	c.paths = make(map[transport.Address]*path, len(addresses))
	for _, address := range addresses {
		c.paths[address] = cmp.Or(known[address], &path{})
	}
}

// dialOrder chooses the addresses of one attempt, and their order.
func (c *Client) dialOrder(addresses []transport.Address, old *connection, s situation) dialOrder {
	now := time.Now()
	// While a server restarts, its address refuses connections, and should be tried
	// again soon. Addresses that the site cannot reach, such as the cloud's private
	// ones, stay silent and would hold up that next try, so they get a short timeout.
	// The link's own address gets the full one while there is a session to resume.
	relinking := old != nil && s.need != needLinkPort
	ended := relinking && old.session.State() == link.Closed
	answers := relinking && c.paths[old.address] != nil && !c.paths[old.address].silent
	connectTimeout := c.schedule.connectTimeout(now)
	order := newDialOrder(func(ctx context.Context, address transport.Address) (net.Conn, error) {
		dialer := *c.options.Dialer
		if ended || answers && address != old.address {
			dialer.ConnectTimeout = connectTimeout + 3*old.roundTrip
		}
		return c.paths[address].dial(ctx, dialer, address)
	}, addresses)
	if s.doubted {
		order.repeats = maxRepeats
	}
	if s.need == needLinkPort || !c.schedule.mayUseAPIServer(now) {
		order.addresses = slices.DeleteFunc(order.addresses, isViaAPIServer)
	}
	switch {
	case old == nil:
	case old.address.APIServer:
		order.apiServerFirst()
		order.prefer(old.address)
	case s.need == needMove:
		order.avoid(old.address)
	case old.session.State() != link.Closed:
		order.prefer(old.address)
		if s.need == needLink && !old.indirect {
			// Callers are waiting, and the path is known: a live server answers in one round trip.
			order.headStart = min(max(3*old.session.RTT(), minHeadStart), order.headStart)
		}
	}
	return order
}

// withAPIServerFailures remembers how the apiserver failed. If this attempt left the
// apiserver out, it adds those earlier failures, so that the error still names them.
func (c *Client) withAPIServerFailures(failures attemptError, order dialOrder, s situation) attemptError {
	switch {
	case slices.ContainsFunc(order.addresses, isViaAPIServer):
		c.schedule.apiServerFailed(time.Now(), s)
		c.apiServerFailures = slices.DeleteFunc(slices.Clone(failures), func(f failure) bool { return !f.address.APIServer })
	case s.need != needLinkPort && !c.schedule.mayUseAPIServer(time.Now()):
		failures = append(failures, c.apiServerFailures...)
	}
	return failures
}

// handshake runs TLS and the link's hello on socket, and resumes old if there is one.
func (c *Client) handshake(ctx context.Context, address transport.Address, socket net.Conn, old *connection, purpose need, patience patience) (*connection, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()

	var previous *link.Session
	var owner string
	if old != nil {
		previous, owner = old.session, old.owner()
	}
	identity := c.options.Identity
	ours, trust := identity.Current(), identity.Trust()
	if ours == nil {
		_ = socket.Close()
		return nil, errors.New("the certificate expired during the dial")
	}
	conn, began := tls.Client(link.Wire(socket), pki.ClientTLS(identity, address.ServerName(), owner)), time.Now()
	if err := patience.await(ctx, conn.HandshakeContext); err != nil {
		_ = socket.Close()
		return nil, c.explain(err, ours)
	}
	chain := conn.ConnectionState().PeerCertificates
	works := old != nil && (purpose == needLinkPort || (purpose == needLink || c.recalled(old)) && old.session.State() == link.Connected)
	if works && chain[0].Subject.CommonName != old.theirs.chain[0].Subject.CommonName {
		// A replica that cannot relay to the session's owner answers as itself. It would
		// start a new session, and so end the streams of a link that works.
		_ = socket.Close()
		return nil, errors.New("the replica there cannot reach the one that holds the link")
	}
	config, path, secured := c.options.Link, c.paths[address], time.Now()
	if !path.tested {
		config.Padding = padding
		defer time.AfterFunc(paddingTimeout+4*secured.Sub(began), cancel).Stop()
	}
	c.inHello.Store(true)
	defer c.inHello.Store(false)
	session, err := link.Connect(ctx, conn, previous, c.hello(address, socket), &config)
	switch {
	case err != nil && ctx.Err() != nil && !path.tested && time.Since(secured) >= paddingTimeout:
		return nil, errPaddingLost
	case err != nil:
		return nil, c.explain(err, ours)
	}
	path.linked(time.Now())
	return &connection{
		session:   session,
		address:   address,
		mtu:       path.mtu(),
		roundTrip: secured.Sub(began),
		indirect:  !transport.Direct(socket),
		ours:      ours,
		theirs:    newServerCertificate(time.Now(), chain, trust),
		greeting:  protocol.ParseGreeting(session.PeerMeta()),
	}, nil
}

func (c *Client) hello(address transport.Address, conn net.Conn) link.Meta {
	hello := link.Meta{protocol.VersionKey: version.String()}
	if address.APIServer {
		hello[protocol.ViaKey] = statusapi.ViaAPIServer
	}
	if mtu := c.paths[address].mtu(); mtu != 0 {
		hello[protocol.MTUKey] = strconv.Itoa(mtu)
	}
	if congestion := socket.Of(conn).Congestion(); congestion != "" {
		hello[protocol.CongestionKey] = congestion
	}
	maps.Copy(hello, c.options.Hello)
	return hello
}

// explain says what a failed handshake means, and asks for a new certificate
// if the server turned ours down.
func (c *Client) explain(err error, ours *tls.Certificate) error {
	var renew bool
	if refused, ok := errors.AsType[*link.Error](err); ok {
		renew = refused.Code == protocol.CodeStaleIdentity
	} else {
		err, renew = pki.Explain(err)
	}
	if renew {
		c.options.Identity.Renew(ours, err.Error())
	}
	return err
}
