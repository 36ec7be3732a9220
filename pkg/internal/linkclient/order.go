package linkclient

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	"culvert.dev/culvert/pkg/internal/transport"
)

const (
	dialTimeout = 6 * time.Second
	// A head start is how long one address may try before the next one joins in.
	// Together they last about allHeadStarts, however many addresses are silent.
	minHeadStart  = 100 * time.Millisecond
	allHeadStarts = 3 * transport.HeadStart
	maxRepeats    = 11
)

func isViaAPIServer(address transport.Address) bool { return address.APIServer }

// dialOrder is the addresses of one attempt, in the order to dial them.
type dialOrder struct {
	connect   func(context.Context, transport.Address) (net.Conn, error)
	addresses []transport.Address
	headStart time.Duration
	// repeats is how often an address that led to a hung server gets another try. Behind
	// a load balancer, the next connection may reach another replica.
	repeats int
}

// newDialOrder shuffles the direct addresses, so that a fleet spreads over them, and
// puts those through the apiserver, which are the last resort, behind them.
func newDialOrder(connect func(context.Context, transport.Address) (net.Conn, error), addresses []transport.Address) dialOrder {
	direct, viaAPIServer := split(addresses)
	rand.Shuffle(len(direct), func(i, j int) { direct[i], direct[j] = direct[j], direct[i] })
	headStart := min(max(allHeadStarts/time.Duration(max(len(direct), 1)), minHeadStart), transport.HeadStart)
	return dialOrder{connect: connect, addresses: append(direct, viaAPIServer...), headStart: headStart}
}

func split(addresses []transport.Address) (direct, viaAPIServer []transport.Address) {
	for _, address := range addresses {
		if isViaAPIServer(address) {
			viaAPIServer = append(viaAPIServer, address)
		} else {
			direct = append(direct, address)
		}
	}
	return direct, viaAPIServer
}

func (o *dialOrder) apiServerFirst() {
	direct, viaAPIServer := split(o.addresses)
	o.addresses = slices.Concat(viaAPIServer, direct)
}

// prefer moves an address to the front, if it is listed.
func (o *dialOrder) prefer(address transport.Address) {
	if i := slices.Index(o.addresses, address); i >= 0 {
		o.addresses = slices.Insert(slices.Delete(o.addresses, i, i+1), 0, address)
	}
}

// avoid moves a direct address behind the other direct ones.
func (o *dialOrder) avoid(address transport.Address) {
	direct, viaAPIServer := split(o.addresses)
	if i := slices.Index(direct, address); i >= 0 {
		o.addresses = slices.Concat(direct[:i], direct[i+1:], direct[i:i+1], viaAPIServer)
	}
}

// TryEach makes a single request without a link. It calls use, which owns the
// connection, for one server after another until that succeeds.
func TryEach(ctx context.Context, dialer *transport.Dialer, addresses []transport.Address, use func(transport.Address, net.Conn) error) error {
	if failures := newDialOrder(dialer.Dial, addresses).try(ctx, use); failures != nil {
		return failures
	}
	return nil
}

// try uses up the addresses, and gives each connection to use. It returns nil
// once that succeeds.
func (o dialOrder) try(ctx context.Context, use func(transport.Address, net.Conn) error) attemptError {
	failures := attemptError{}
	for o.addresses = slices.Clone(o.addresses); len(o.addresses) > 0; {
		winner, failed := transport.Race(ctx, o.addresses, o.delay, o.dial)
		if winner != nil {
			if winner.Err = use(winner.To, winner.Conn); winner.Err == nil {
				return nil
			}
			if errors.Is(winner.Err, context.DeadlineExceeded) {
				// A firewall that accepts a connection and then stays silent will do the
				// same at every direct address.
				o.apiServerFirst()
			}
			if errors.Is(winner.Err, errHung) && o.repeats > 0 {
				o.repeats--
				o.avoid(winner.To)
			} else {
				failed = append(failed, *winner)
			}
		}
		for _, each := range failed {
			failures = append(failures, failure{each.To, each.Err})
			o.addresses = slices.DeleteFunc(o.addresses, func(a transport.Address) bool { return a == each.To })
		}
	}
	return failures
}

func (o dialOrder) delay(address transport.Address) time.Duration {
	if isViaAPIServer(address) {
		return transport.HeadStart
	}
	return o.headStart
}

func (o dialOrder) dial(ctx context.Context, address transport.Address) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	return o.connect(ctx, address)
}

type failure struct {
	address transport.Address
	cause   error
}

// attemptError holds one failure for each address.
type attemptError []failure

func (e attemptError) Error() string {
	if len(e) == 0 {
		return "waiting for its turn to link through the apiserver"
	}
	var direct, viaAPIServer []string
	for _, each := range e {
		texts := &direct
		if isViaAPIServer(each.address) {
			texts = &viaAPIServer
		}
		*texts = append(*texts, fmt.Sprintf("%s: %v", each.address, each.cause))
	}
	slices.Sort(direct)
	slices.Sort(viaAPIServer)
	// An Event keeps only the start, and there may be many direct addresses.
	return "cannot link to " + strings.Join(append(viaAPIServer, direct...), "; ")
}

func (e attemptError) Unwrap() []error {
	causes := make([]error, len(e))
	for i, each := range e {
		causes[i] = each.cause
	}
	return causes
}
