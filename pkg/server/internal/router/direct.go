package router

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"culvert.dev/culvert/pkg/internal/inbound"
	"culvert.dev/culvert/pkg/internal/refusal"
)

const directTimeout = 5 * time.Second

// directLeg reaches a cloud node. Reads and writes wait for its dial.
type directLeg struct {
	cancel context.CancelFunc
	dialed chan struct{} // closed once conn or err is set
	conn   net.Conn
	err    error
}

func dialDirect(ctx context.Context, node string, addresses []netip.Addr, port uint16) *directLeg {
	ctx, cancel := context.WithCancel(ctx)
	d := &directLeg{cancel: cancel, dialed: make(chan struct{})}
	go func() {
		defer close(d.dialed)
		d.conn, d.err = dialAny(ctx, node, addresses, port)
	}()
	return d
}

func dialAny(ctx context.Context, node string, addresses []netip.Addr, port uint16) (net.Conn, error) {
	dialer := net.Dialer{Timeout: directTimeout / time.Duration(len(addresses))}
	var first error
	for _, address := range addresses {
		conn, err := dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(address, port).String())
		if err == nil {
			return conn, nil
		}
		first = cmp.Or(first, err)
	}
	reason := refusal.DialFailed
	if timeout, ok := errors.AsType[net.Error](first); ok && timeout.Timeout() {
		reason = refusal.DialTimeout
	}
	return nil, refusal.New(reason, node, "cannot connect to cloud node %s (%v); if it is behind NAT, label it as an edge node", node, first)
}

func (d *directLeg) ready(ctx context.Context) (io.ReadWriteCloser, error) {
	select {
	case <-d.dialed:
		return d.conn, d.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (d *directLeg) Read(b []byte) (int, error) {
	if <-d.dialed; d.err != nil {
		return 0, d.err
	}
	return d.conn.Read(b)
}

func (d *directLeg) Write(b []byte) (int, error) {
	if <-d.dialed; d.err != nil {
		return 0, d.err
	}
	return d.conn.Write(b)
}

func (d *directLeg) Close() error {
	d.cancel()
	if <-d.dialed; d.err != nil {
		return nil // There is nothing to close.
	}
	return d.conn.Close()
}

func (d *directLeg) abort(string) {
	d.cancel()
	if <-d.dialed; d.err == nil {
		inbound.Reset(d.conn)
	}
}
