// Package konnectivity speaks the two gRPC services of konnectivity
// (sigs.k8s.io/apiserver-network-proxy): the one that an apiserver's egress
// selector calls, and the one that stock agents connect to.
//
// Its protocol has no flow control for each connection and no half-close. This
// package keeps those gaps from reaching any other connection than the one at fault.
package konnectivity

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	wire "sigs.k8s.io/apiserver-network-proxy/konnectivity-client/proto/client"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/refusal"
	"culvert.dev/culvert/pkg/server/internal/door"
	"culvert.dev/culvert/pkg/server/internal/proxy"
)

const (
	// connectID can be constant, since each dial has a gRPC stream to itself.
	connectID = 1
	// headStart holds back a target that speaks first: the client drops data
	// that arrives before it has noted the dial's answer.
	headStart = 200 * time.Millisecond
	// window is the gRPC flow-control window, fixed since the socket is local.
	window = 1 << 20
	// socketBuffer is how much one system call moves.
	socketBuffer = 128 << 10
	// A caller that has sent uploadBytes may fill its window, and so
	// needs that many more places in the budget.
	uploadBytes, uploadPlaces = 128 << 10, window / link.PlaceSize
)

// errClosed is the cause of a call that either side has ended in good order.
var errClosed = errors.New("the connection was closed")

// Door serves the egress selector's GRPC protocol.
type Door struct {
	wire.UnimplementedProxyServiceServer

	Opener           proxy.Opener
	Budget           *link.Budget
	HandshakeTimeout time.Duration
	// Rejected hears of callers that never reached the proxy.
	Rejected func(*refusal.Error)
}

// Serve takes calls until ctx ends, and then aborts them.
func (d *Door) Serve(ctx context.Context, listener net.Listener) error {
	server := grpc.NewServer(
		grpc.ConnectionTimeout(d.HandshakeTimeout),
		grpc.StaticStreamWindowSize(window),
		grpc.StaticConnWindowSize(window),
		grpc.ForceServerCodecV2(newCodec()),
		grpc.ReadBufferSize(socketBuffer),
		grpc.WriteBufferSize(socketBuffer),
		grpc.SharedWriteBuffer(true),
		grpc.WaitForHandlers(true),
	)
	wire.RegisterProxyServiceServer(server, d)
	return serve(ctx, server, listener)
}

func serve(ctx context.Context, server *grpc.Server, listener net.Listener) error {
	defer server.Stop()
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); errors.Is(err, net.ErrClosed) {
		<-ctx.Done() // The calls go on.
	} else if err != nil && ctx.Err() == nil {
		return fmt.Errorf("serving gRPC on %s: %w", listener.Addr(), err)
	}
	return nil
}

// call is one dial and its data. receive is its stream's only reader, and
// Proxy's goroutine the only writer.
type call struct {
	stream wire.ProxyService_ProxyServer
	dials  chan *wire.DialRequest // holds the first
	opened chan proxy.Path        // holds the path once the caller may use it
	spoke  func()
	hangUp context.CancelCauseFunc
	budget *link.Budget
}

// Proxy implements the gRPC service.
func (d *Door) Proxy(stream wire.ProxyService_ProxyServer) error {
	ctx, hangUp := context.WithCancelCause(stream.Context())
	defer hangUp(nil)
	spoken := make(chan struct{})
	c := &call{
		stream: stream, dials: make(chan *wire.DialRequest, 1), opened: make(chan proxy.Path, 1),
		spoke: sync.OnceFunc(func() { close(spoken) }), hangUp: hangUp, budget: d.Budget,
	}
	go c.receive(ctx) // Proxy's return ends the stream, and with it this goroutine.

	var dial *wire.DialRequest
	select {
	case dial = <-c.dials:
	case <-ctx.Done():
		return nil
	case <-time.After(d.HandshakeTimeout):
		why := refusal.New(refusal.Limit, "", "the caller named no target within %s (--handshake-timeout)", d.HandshakeTimeout)
		d.Rejected(why)
		return status.Error(codes.DeadlineExceeded, why.Error())
	}

	path, err := d.open(ctx, dial)
	if err == nil {
		closePath := sync.OnceFunc(func() {
			if !errors.Is(context.Cause(ctx), errClosed) {
				path.Abort()
			}
			_ = path.Close()
		})
		defer closePath()
		defer context.AfterFunc(ctx, closePath)()
		err = path.Ready(ctx)
	}
	if err != nil {
		return stream.Send(dialResponse(&wire.DialResponse{Random: dial.GetRandom(), Error: err.Error()}))
	}
	c.opened <- path
	if err := stream.Send(dialResponse(&wire.DialResponse{Random: dial.GetRandom(), ConnectID: connectID})); err != nil {
		return err
	}
	select {
	case <-spoken:
	case <-ctx.Done():
	case <-time.After(headStart):
	}

	closed := &wire.CloseResponse{ConnectID: connectID}
	switch err := sendData(path, connectID, stream.Send); {
	case err == nil:
		hangUp(errClosed)
	case !errors.Is(context.Cause(ctx), errClosed):
		closed.Error = cmp.Or(context.Cause(ctx), err).Error()
	}
	return stream.Send(&wire.Packet{Type: wire.PacketType_CLOSE_RSP, Payload: &wire.Packet_CloseResponse{CloseResponse: closed}})
}

func (d *Door) open(ctx context.Context, dial *wire.DialRequest) (proxy.Path, error) {
	request, why := door.GRPC.Request(dial.GetAddress())
	if why == nil && dial.GetProtocol() != "tcp" {
		why = refusal.New(refusal.BadRequest, "", "protocol %.20q is not carried; use tcp", dial.GetProtocol())
	}
	if why != nil {
		d.Rejected(why)
		return nil, why
	}
	request.Buffered = true
	return d.Opener.Open(ctx, request)
}

// receive ends the call when the caller closes, cancels or goes away. A slow
// target blocks it, and gRPC then slows this caller alone.
func (c *call) receive(ctx context.Context) {
	defer c.hangUp(nil)
	var target io.Writer
	var sent int
	var in inbox
	for c.stream.RecvMsg(&in) == nil {
		switch packet := in.packet; packet.GetType() {
		case wire.PacketType_DIAL_REQ:
			select {
			case c.dials <- packet.GetDialRequest():
			default:
			}
		case wire.PacketType_DATA:
			if target == nil {
				select {
				case target = <-c.opened:
					c.spoke()
				case <-ctx.Done():
					return
				}
			}
			if sent < uploadBytes {
				if sent += len(packet.GetData().GetData()); sent >= uploadBytes {
					context.AfterFunc(ctx, c.budget.Occupy(uploadPlaces))
				}
			}
			if _, err := target.Write(packet.GetData().GetData()); err != nil {
				target = io.Discard // What the target sent before it closed is still on its way.
			}
		case wire.PacketType_CLOSE_REQ, wire.PacketType_DIAL_CLS:
			c.hangUp(errClosed)
			return
		default:
		}
	}
}

func dialResponse(response *wire.DialResponse) *wire.Packet {
	return &wire.Packet{Type: wire.PacketType_DIAL_RSP, Payload: &wire.Packet_DialResponse{DialResponse: response}}
}

// A read that waits keeps its buffer, and most connections idle. So the large one
// is borrowed only after a full read. It fits gRPC's 32 KiB buffers: above that,
// each side clears 1 MiB for a message.
const minChunk, maxChunk = 4 << 10, 32<<10 - 32

// sendData sends what it reads as DATA packets, until the end of file. It never
// sends an empty one, which a client would take for that end.
func sendData(from io.Reader, id int64, send func(*wire.Packet) error) error {
	// pass reports whether it filled the buffer.
	pass := func(buffer []byte) (bool, error) {
		n, err := from.Read(buffer)
		if n > 0 {
			// gRPC has copied the bytes by the time that Send returns.
			if err := send(dataPacket(id, buffer[:n])); err != nil {
				return false, fmt.Errorf("sending: %w", err)
			}
		}
		return n == len(buffer), err
	}
	for small := make([]byte, minChunk); ; {
		full, err := pass(small)
		if full {
			large := mem.DefaultBufferPool().Get(maxChunk)
			for full && err == nil {
				full, err = pass(*large)
			}
			mem.DefaultBufferPool().Put(large)
		}
		if err == io.EOF { //nolint:errorlint // An error that only wraps io.EOF is no clean end.
			return nil
		} else if err != nil {
			return err
		}
	}
}
