package agent

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/agent/internal/metrics"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/pkg/internal/throttle"
)

// streamServer joins each stream that a server opens to the connection that dial makes for it.
type streamServer struct {
	dial     func(context.Context, link.Target) (net.Conn, error)
	open     atomic.Int64
	joins    link.Joins[struct{}]
	outcomes *metrics.Counts
	repeats  *throttle.Repeats
}

func newStreamServer(dial func(context.Context, link.Target) (net.Conn, error), outcomes *metrics.Counts) *streamServer {
	return &streamServer{dial: dial, outcomes: outcomes, repeats: throttle.New(time.Minute, 10)}
}

// serve carries one stream to its end.
func (s *streamServer) serve(ctx context.Context, stream *link.Stream) {
	s.open.Add(1)
	defer s.open.Add(-1)
	conn, err := s.dial(ctx, stream.Target())
	if err != nil {
		s.refuse(ctx, stream, err)
		return
	}
	conn = socket.Adopt(conn)
	s.outcomes.Add("Connected")
	stream.Confirm()
	if _, _, err := s.joins.Join(link.NoNote, stream, conn); err != nil {
		klog.FromContext(ctx).V(4).Info("A stream ended early", "port", stream.Target().Port, "cause", err)
	}
}

// resume carries a stream that an earlier process began.
func (s *streamServer) resume(join link.Inherited[struct{}]) {
	s.open.Add(1)
	defer s.open.Add(-1)
	_, _, _ = s.joins.Resume(link.NoNote, join) // The server reports the outcome.
}

func (s *streamServer) refuse(ctx context.Context, stream *link.Stream, cause error) {
	refused, ok := errors.AsType[*link.Error](cause)
	if !ok {
		refused = &link.Error{Code: link.CodeDialFailed, Message: cause.Error()}
	}
	s.outcomes.Add(string(refused.Code))
	if s.repeats.Allow(refused.Message) {
		klog.FromContext(ctx).Info("Refused a stream", "cause", refused.Message)
	}
	stream.Reset(refused)
}
