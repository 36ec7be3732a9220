package linkclient

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"time"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/transport"
)

// helloPatience is how long Hold waits for the answer to a hello.
const helloPatience = time.Second

// savedClient is followed by the current session, if it has a chain, and by the draining ones.
type savedClient struct {
	Address  transport.Address `json:"address"`
	Indirect bool              `json:"indirect,omitempty"`
	Chain    pki.Chain         `json:"chain,omitempty"`
	Greeting link.Meta         `json:"greeting,omitempty"`
	Draining int               `json:"draining,omitempty"`
}

// Try returns nil if a server would let this client link. It displaces no session. Call it only before Run.
func (c *Client) Try(ctx context.Context) error {
	s := situation{need: needLink}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-c.reconsider:
	case <-c.options.Identity.Changed():
	case <-time.After(c.schedule.wait(time.Now(), s)):
	}
	err := c.try(ctx)
	if c.schedule.attempted(time.Now(), s, false); err == nil {
		c.schedule = schedule{maxRetry: c.options.MaxRetry}
	} else if ctx.Err() == nil {
		c.recordFailure(err)
	}
	return err
}

func (c *Client) try(ctx context.Context) error {
	addresses, ours, err := c.prerequisites()
	if err != nil {
		return err
	}
	c.updatePaths(addresses, nil, situation{})
	dial := func(ctx context.Context, address transport.Address) (net.Conn, error) {
		return c.paths[address].dial(ctx, *c.options.Dialer, address)
	}
	if failures := newDialOrder(dial, addresses).try(ctx, func(address transport.Address, conn net.Conn) error {
		ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		err := link.Try(ctx, tls.Client(conn, pki.ClientTLS(c.options.Identity, address.ServerName(), "")), c.options.Hello)
		if c.paths[address].failed(err); err != nil {
			return c.explain(err, ours)
		}
		return nil
	}); failures != nil {
		return failures
	}
	return nil
}

// Hold ends Run, which must have been started, and leaves the sessions open for Send.
func (c *Client) Hold() {
	// The server may have moved the session to the new connection already, and would lose it.
	for end := time.Now().Add(helloPatience); c.inHello.Load() && time.Now().Before(end); {
		time.Sleep(time.Millisecond)
	}
	c.leave()
	<-c.left
	for _, session := range c.sessions() {
		session.Hold()
	}
}

// recalled reports whether a link with streams only has to leave a process that is being replaced.
func (c *Client) recalled(old *connection) bool {
	c.mu.Lock()
	asked := old.greeting.Redial || old.ours == nil
	c.mu.Unlock()
	return asked && old.session.Streams() > 0
}

// sessions is for the goroutine that has held the client.
func (c *Client) sessions() []*link.Session {
	if c.current == nil {
		return c.draining
	}
	return slices.Concat([]*link.Session{c.current.session}, c.draining)
}

// Send moves the sessions to a new process.
func (c *Client) Send(to *link.Sender) {
	saved := savedClient{Draining: len(c.draining)}
	c.mu.Lock()
	if current := c.current; current != nil {
		saved.Address, saved.Indirect, saved.Chain, saved.Greeting = current.address, current.indirect, current.theirs.chain, current.greeting.Meta()
	}
	c.mu.Unlock()
	channel.Write(to.Channel, saved)
	for _, session := range c.sessions() {
		to.Send(session)
	}
}

// Receive takes what Send wrote. Run then resumes the session on a connection of its own. ctx is for Serve.
func (c *Client) Receive(ctx context.Context, from *link.Receiver) {
	saved, config := channel.Read[savedClient](from.Channel), c.linkConfig(ctx)
	var current *link.Session
	if len(saved.Chain) > 0 {
		current = from.Receive(&config)
	}
	var draining []*link.Session
	for range saved.Draining {
		if session := from.Receive(&config); session != nil {
			draining = append(draining, session)
		}
	}
	from.OnStart(func() {
		if c.draining = draining; current == nil {
			return
		}
		inherited := &connection{
			session: current, address: saved.Address, indirect: saved.Indirect, greeting: protocol.ParseGreeting(saved.Greeting),
			theirs: newServerCertificate(time.Now(), saved.Chain, nil),
		}
		c.mu.Lock()
		c.current = inherited
		c.mu.Unlock()
		c.announce(inherited.greeting)
	})
}
