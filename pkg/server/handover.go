package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/handover"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/server/internal/door"
	"culvert.dev/culvert/pkg/server/internal/proxy"
)

const (
	// openPatience is how long new callers queue for the sake of those whose paths are opening.
	openPatience   = time.Second
	resignPatience = 2 * time.Second
	endingPatience = time.Second
	pollPeriod     = 5 * time.Millisecond
	portsPeriod    = 100 * time.Millisecond
)

// proven names what would keep this process from serving, if it were its turn.
func (s *server) proven() error {
	problems := []error{s.cluster.Ready(), s.links.Credentials()}
	if s.pods.claims != nil {
		problems = append(problems, s.pods.claims.Ready())
	}
	if s.membersEnabled {
		problems = append(problems, s.members.Ready())
	}
	return errors.Join(problems...)
}

// standBy returns once this process has its listeners and is to serve. tookOver is nil unless
// it has the old one's links and streams too. prepared is called, perhaps twice, when the listeners are open.
func (s *server) standBy(stop, serving context.Context, prepared func()) (tookOver func(), err error) {
	tookOver, err = s.sockets.process.StandBy(stop, handover.Standby{
		Credentials: s.identity,
		Prove:       func(context.Context) error { return s.proven() },
		Prepare: func(ctx context.Context) error {
			if s.sockets.listening {
				return nil
			}
			err := s.sockets.listen(ctx, s.options)
			if err != nil {
				return fmt.Errorf("%w; if the running server has that address for another purpose, free it in one upgrade and use it in the next", err)
			}
			prepared()
			return nil
		},
		Receive: func(from *link.Receiver) {
			s.links.ReceiveHold(from)
			s.proxy.Receive(from, func(request proxy.Request, caller net.Conn, carry func(proxy.Request)) {
				if s.admits(door.Kind(request.Door), request.Source.Addr()) {
					s.doors.Resume(serving, request, caller, carry)
				}
			})
			s.links.Receive(from)
		},
	})
	if err == nil && !s.sockets.listening {
		err = s.awaitPorts(stop)
	}
	if err == nil {
		prepared()
	}
	return tookOver, err
}

// awaitPorts waits for a server that cannot hand over to end. The startup probe lets
// Kubernetes end it once this process has proved itself.
func (s *server) awaitPorts(ctx context.Context) error {
	say := sync.OnceFunc(func() { klog.FromContext(ctx).Info("Waiting for the server that has this host's ports to end") })
	return wait.PollUntilContextCancel(ctx, portsPeriod, true, func(ctx context.Context) (bool, error) {
		err := s.sockets.listen(ctx, s.options)
		if !errors.Is(err, syscall.EADDRINUSE) {
			return true, err
		}
		if say(); s.proven() == nil {
			s.started()
		}
		return false, nil
	})
}

// serverRunsHere tells a port that an earlier release holds from one that another program does.
func (o *options) serverRunsHere(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	host := o.bindAddress
	if ip := net.ParseIP(host); ip == nil || ip.IsUnspecified() {
		host = "127.0.0.1"
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+hostPort(host, o.metrics.number)+"/metrics", nil)
	if err != nil {
		return false
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	page, _ := io.ReadAll(io.LimitReader(response.Body, 1<<20)) // What came is enough to tell.
	return strings.Contains(string(page), "culvert_server_")
}

// beginHandOver returns nil if no process stands by. The Lease is given up first: the
// new process campaigns under the same name, and a late release would take it from that one.
func (s *server) beginHandOver(ctx context.Context, resigned <-chan struct{}) *handover.Successor {
	if s.sockets.process.HasStandby() {
		select {
		case <-resigned:
		case <-time.After(resignPatience):
		}
	}
	return s.sockets.process.Begin(ctx)
}

// handOver returns once the new process serves. Until then both answer DNS and probes,
// and new callers wait in the kernel's queues.
func (s *server) handOver(ctx context.Context, to *handover.Successor) {
	s.sockets.process.Close(s.sockets.dns, s.sockets.tcp[&s.dns], s.sockets.tcp[&s.metrics])
	s.doors.Retire()
	quiet := 0 // Twice in a row, as a caller is counted a moment after it is accepted.
	_ = wait.PollUntilContextTimeout(ctx, pollPeriod, openPatience, false, func(context.Context) (bool, error) {
		if quiet++; s.doors.Opening() > 0 {
			quiet = 0
		}
		return quiet == 2, nil
	})
	s.links.Hold(&to.Sender)
	s.proxy.Send(&to.Sender)
	s.links.Send(&to.Sender)
	to.Finish(ctx)
}

// leftOver counts what a replaced process still carries.
func (s *server) leftOver() int {
	return cmp.Or(s.proxy.Count(), s.doors.Opening()) + s.links.Relays()
}
