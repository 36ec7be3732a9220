package linkclient

import (
	"context"
	"crypto/tls"
	"time"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/throttle"
)

// secondRetry is the pause after a second connection has failed. Some sites allow only one.
const secondRetry = 30 * time.Second

// addSeconds dials a second connection whenever the current session wants one, until ctx ends.
// It runs beside Run's loop, which must stay free to replace the first.
func (c *Client) addSeconds(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.wantsSecond:
		}
		c.mu.Lock()
		current := c.current
		c.mu.Unlock()
		if !current.session.WantsSecond() {
			continue
		}
		if err := c.addSecond(ctx, current); err != nil && ctx.Err() == nil {
			if c.repeats.Allow("second" + throttle.Gist(err.Error())) {
				klog.FromContext(ctx).Info("Could not open a second connection, so shells may lag while a copy runs", "address", current.address.String(), "cause", err)
			}
			select {
			case <-ctx.Done():
			case <-time.After(secondRetry):
			}
		}
	}
}

// addSecond goes the way that the first connection went, and names the replica that holds the session.
func (c *Client) addSecond(ctx context.Context, first *connection) error {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout+handshakeTimeout)
	defer cancel()
	dialer := *c.options.Dialer
	dialer.MTU = first.mtu
	socket, err := dialer.Dial(ctx, first.address)
	if err != nil {
		return err
	}
	config := pki.ClientTLS(c.options.Identity, first.address.ServerName(), first.owner())
	return first.session.AddSecond(ctx, tls.Client(link.Wire(socket), config), c.options.Hello)
}

func (c *Client) secondWanted(session *link.Session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != nil && c.current.session == session {
		c.wantsSecond.Ring()
	}
}
