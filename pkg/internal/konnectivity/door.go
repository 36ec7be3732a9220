// Package konnectivity speaks the two gRPC services of konnectivity
// (sigs.k8s.io/apiserver-network-proxy): the one that an apiserver's egress
// selector calls, and the one that stock agents connect to.
//
// Its protocol has no flow control for each connection and no half-close. This
// package keeps those gaps from reaching any other connection than the one at fault.
package konnectivity

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	wire "sigs.k8s.io/apiserver-network-proxy/konnectivity-client/proto/client"

	"culvert.dev/culvert/pkg/internal/door"
	"culvert.dev/culvert/pkg/internal/refusal"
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
)

// Door serves the egress selector's GRPC protocol.
type Door struct {
	wire.UnimplementedProxyServiceServer

	Router           door.Router
	HandshakeTimeout time.Duration
	// Rejected hears of callers that never reached the Router.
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
	if err := server.Serve(listener); err != nil && ctx.Err() == nil {
		return fmt.Errorf("serving gRPC on %s: %w", listener.Addr(), err)
	}
	return nil
}

// call is one dial and its data. receive is its stream's only reader, and
// Proxy's goroutine the only writer.
type call struct {
	stream wire.ProxyService_ProxyServer
	dials  chan *wire.DialRequest // holds the first
	opened chan door.Path         // holds the path once the caller may use it
	spoke  func()
	hangUp context.CancelFunc
}

// Proxy implements the gRPC service.
func (d *Door) Proxy(stream wire.ProxyService_ProxyServer) error {
	ctx, hangUp := context.WithCancel(stream.Context())
	defer hangUp()
	spoken := make(chan struct{})
	c := &call{
		stream: stream, dials: make(chan *wire.DialRequest, 1), opened: make(chan door.Path, 1),
		spoke: sync.OnceFunc(func() { close(spoken) }), hangUp: hangUp,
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
		closePath := sync.OnceFunc(func() { _ = path.Close() })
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
	if err := sendData(path, connectID, stream.Send); err != nil && ctx.Err() == nil {
		closed.Error = err.Error()
	}
	return stream.Send(&wire.Packet{Type: wire.PacketType_CLOSE_RSP, Payload: &wire.Packet_CloseResponse{CloseResponse: closed}})
}

func (d *Door) open(ctx context.Context, dial *wire.DialRequest) (door.Path, error) {
	request, why := door.ParseRequest(door.GRPC, dial.GetAddress())
	if why == nil && dial.GetProtocol() != "tcp" {
		why = refusal.New(refusal.BadRequest, "", "protocol %.20q is not carried; use tcp", dial.GetProtocol())
	}
	if why != nil {
		d.Rejected(why)
		return nil, why
	}
	return d.Router.Open(ctx, request)
}

// receive ends the call when the caller closes, cancels or goes away. A slow
// target blocks it, and gRPC then slows this caller alone.
func (c *call) receive(ctx context.Context) {
	defer c.hangUp()
	var target io.Writer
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
			if _, err := target.Write(packet.GetData().GetData()); err != nil {
				target = io.Discard // What the target sent before it closed is still on its way.
			}
		case wire.PacketType_CLOSE_REQ, wire.PacketType_DIAL_CLS:
			return
		default:
		}
	}
}

func dialResponse(response *wire.DialResponse) *wire.Packet {
	return &wire.Packet{Type: wire.PacketType_DIAL_RSP, Payload: &wire.Packet_DialResponse{DialResponse: response}}
}

// Chunks start small, since most connections idle, and grow with the traffic. The
// largest fits gRPC's 32 KiB buffers: above that, each side clears 1 MiB for a message.
const minChunk, maxChunk = 4 << 10, 32<<10 - 32

// sendData sends what it reads as DATA packets, until the end of file. It never
// sends an empty one, which a client would take for that end.
func sendData(from io.Reader, id int64, send func(*wire.Packet) error) error {
	buffer := make([]byte, minChunk)
	for {
		n, err := from.Read(buffer)
		if n > 0 {
			// gRPC has copied the bytes by the time that Send returns.
			if err := send(dataPacket(id, buffer[:n])); err != nil {
				return err
			}
		}
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case n == len(buffer) && n < maxChunk:
			buffer = make([]byte, min(4*n, maxChunk))
		}
	}
}
