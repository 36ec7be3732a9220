package linkclient

import (
	"context"
	"errors"
	"net"
	"os"
	"time"

	"culvert.dev/culvert/pkg/internal/transport"
)

const (
	// smallMTU is the least that IPv6 allows, and so passes nearly every tunnel.
	smallMTU = 1280
	// padding makes a hello fill a packet of the usual 1,500 bytes.
	padding = 1500
	// paddingTimeout is how long a padded hello may take beyond a few times what
	// TLS took. It lets TCP resend a lost packet or two.
	paddingTimeout = 1500 * time.Millisecond
	// paddedTries padded hellos must vanish before large packets are blamed.
	paddedTries = 2
	// smallMTULifetime is how long packets stay small before a new test. A path can
	// change, as a vehicle's does.
	smallMTULifetime = time.Hour
)

var errPaddingLost = errors.New("large packets seem to be dropped on the way")

// path is what is known of the way to one address. Some drop large packets and
// the ICMP that would say so: a link then comes up, and stalls when it has data
// to carry. So the first hello is padded, and if that vanishes, packets shrink.
type path struct {
	tested bool      // hellos need no more padding
	lost   int       // padded hellos in a row that vanished
	found  time.Time // when small packets passed after that
	// stalled says that a step timed out after TCP had connected. The next dial uses
	// small packets, in case TLS's own large ones were dropped.
	stalled bool
	// silent says that the last dial got no answer.
	silent bool
}

// mtu is the size that the path was shown to need, or zero.
func (p *path) mtu() int {
	if p.lost == paddedTries {
		return smallMTU
	}
	return 0
}

func (p *path) dial(ctx context.Context, dialer transport.Dialer, address transport.Address) (net.Conn, error) {
	if dialer.MTU = p.mtu(); p.stalled {
		dialer.MTU = smallMTU
	}
	conn, err := dialer.Dial(ctx, address)
	if failure, ok := errors.AsType[*net.OpError](err); !ok || failure.Op != "dial" {
		p.failed(err)
	} else if !p.tested && !errors.Is(err, context.Canceled) {
		*p = path{} // Nothing passes, whatever its size.
	}
	p.silent = errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
	return conn, err
}

// failed takes the outcome of any step on a connection that TCP has made.
func (p *path) failed(err error) {
	switch {
	case errors.Is(err, errPaddingLost) && p.lost == paddedTries:
		*p = path{tested: true} // Size is not the cause, and the test must not keep a link down.
	case errors.Is(err, errPaddingLost):
		p.lost++
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, errHung):
		p.stalled = !p.stalled
	}
}

func (p *path) linked(now time.Time) {
	if !p.tested {
		if p.found = now; p.mtu() == 0 {
			p.lost = 0
		}
	}
	p.tested, p.stalled = true, false
}

// reconsider has the path tested again in two cases: a link with streams failed
// soon after its handshake, as if large packets were dropped; or packets have been
// small for long, and no stream is waiting for the link.
func (p *path) reconsider(now, linkedAt time.Time, s situation) {
	switch {
	case !p.tested || s.need != needLink:
	case p.mtu() == 0 && s.urgent && now.Sub(linkedAt) < shortOutage, p.mtu() != 0 && !s.urgent && now.Sub(p.found) > smallMTULifetime:
		*p = path{}
	}
}
