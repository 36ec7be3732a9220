package proxy

import (
	"context"
	"net"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/socket"
)

// pendingLeg is a leg that can carry nothing until its dial has ended. Reads and writes wait for that.
type pendingLeg struct {
	cancel context.CancelFunc
	dialed chan struct{} // closed once conn or err is set
	connection
	err error
}

func startDial(ctx context.Context, dial func(context.Context) (connection, error)) *pendingLeg {
	ctx, cancel := context.WithCancel(ctx)
	d := &pendingLeg{cancel: cancel, dialed: make(chan struct{})}
	go func() {
		defer close(d.dialed)
		d.connection, d.err = dial(ctx)
	}()
	return d
}

// dialed returns the leg of a connection that exists already.
func dialed(conn connection) *pendingLeg {
	return startDial(context.Background(), func(context.Context) (connection, error) { return conn, nil })
}

func (d *pendingLeg) ready(ctx context.Context) (connection, error) {
	select {
	case <-d.dialed:
		return d.connection, d.err
	case <-ctx.Done():
		return connection{}, ctx.Err()
	}
}

func (d *pendingLeg) Read(b []byte) (int, error) {
	if <-d.dialed; d.err != nil {
		return 0, d.err
	}
	return d.conn.Read(b)
}

func (d *pendingLeg) Write(b []byte) (int, error) {
	if <-d.dialed; d.err != nil {
		return 0, d.err
	}
	return d.conn.Write(b)
}

func (d *pendingLeg) Close() error {
	d.cancel()
	if <-d.dialed; d.err != nil {
		return nil // There is nothing to close.
	}
	if conn, ok := d.conn.(net.Conn); ok {
		go socket.Finish(conn) //nolint:errcheck // It may wait a minute for a target that does not read.
		return nil
	}
	return d.conn.Close()
}

func (d *pendingLeg) abort(why string) {
	d.cancel()
	if <-d.dialed; d.err != nil {
		return
	}
	switch conn := d.conn.(type) {
	case *link.Stream:
		streamLeg{Stream: conn}.abort(why)
	case net.Conn:
		socket.Reset(conn)
	}
}
