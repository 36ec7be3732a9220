package transport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	// lookupTimeout outlasts two rounds of three silent nameservers, for a name and one search domain.
	lookupTimeout = 75 * time.Second
	// lookupPatience is how long a dial waits for an answer if it has an earlier one.
	lookupPatience = time.Second
	maxNames       = 64
)

// Resolver looks up names for dials. A lookup outlives the dial that began it,
// and a later dial uses its answer, so a slow or lost nameserver only delays a link.
type Resolver struct {
	// Lookup is net.DefaultResolver.LookupNetIP, or its like.
	Lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)

	lookups singleflight.Group
	mu      sync.Mutex
	answers map[string][]netip.Addr
}

func (r *Resolver) resolve(ctx context.Context, name string) ([]netip.Addr, error) {
	r.mu.Lock()
	earlier := r.answers[name]
	r.mu.Unlock()
	var enough <-chan time.Time
	if earlier != nil {
		enough = time.After(lookupPatience)
	}
	var cause error
	select {
	case result := <-r.lookups.DoChan(name, func() (any, error) { return r.lookUp(context.WithoutCancel(ctx), name) }):
		if cause = result.Err; cause == nil {
			return result.Val.([]netip.Addr), nil
		}
		// The nameserver may stay out of reach for as long as streams wait for the link.
		if failure, ok := errors.AsType[*net.DNSError](cause); earlier != nil && (!ok || !failure.IsNotFound) {
			return earlier, nil
		}
	case <-enough:
		return earlier, nil
	case <-ctx.Done():
		cause = &net.DNSError{Name: name, Err: "no answer yet", IsTimeout: true}
	}
	return nil, fmt.Errorf("%w; check the name, and the node's /etc/resolv.conf", cause)
}

func (r *Resolver) lookUp(ctx context.Context, name string) ([]netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	answer, err := r.Lookup(ctx, "ip", name)
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.answers == nil || len(r.answers) >= maxNames {
		r.answers = map[string][]netip.Addr{}
	}
	r.answers[name] = answer
	return answer, nil
}
