package handover

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/inbound"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
)

const (
	// maxStrangers bounds the local processes that have not yet shown a certificate.
	maxStrangers = 8
	// answerTimeout is how long a standby may take to answer "begin".
	answerTimeout = 2 * time.Second
)

// standby is a process that has been offered the listeners.
type standby struct {
	channel *channel.Channel
	ready   bool       // guarded by Process.mu
	answer  chan error // to "begin"
}

// Serve lets one other process at a time stand by, until ctx ends or this one hands over.
func (p *Process) Serve(ctx context.Context, credentials pki.Credentials) {
	gate := inbound.NewGate(maxStrangers, 0)
	// The name may be held for a while by a process that this one could not take over from.
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		listener, err := p.claim()
		if err != nil {
			return
		}
		_ = inbound.Serve(ctx, listener, func(ctx context.Context, conn net.Conn) {
			leave, err := gate.Enter(inbound.Source(conn).Addr())
			if local, ok := conn.(*net.UnixConn); ok && err == nil {
				other, err := authenticate(ctx, local, tls.Server(local, pki.HandoverTLS(credentials, callerName(local.RemoteAddr()))))
				if leave(); err == nil {
					p.admit(ctx, other)
					return
				}
			}
			_ = conn.Close()
		})
	}, time.Second)
}

// admit returns when the other process has gone, or has answered "begin".
func (p *Process) admit(ctx context.Context, other *channel.Channel) {
	s := &standby{channel: other, answer: make(chan error, 1)}
	p.mu.Lock()
	busy := p.standby != nil
	if !busy {
		p.standby = s
	}
	p.mu.Unlock()
	channel.Write(other, offer{Format: p.format, Busy: busy})
	if busy {
		_ = other.Flush()
		other.Close()
		return
	}
	defer context.AfterFunc(ctx, other.Interrupt)()
	p.ownFiles(false) // That process may come to serve them, even without a hand-over.
	p.sendListeners(other, false)
	_ = other.Flush() // Await fails too.
	_, err := channel.Await[signal](other)
	if err == nil {
		p.mu.Lock()
		s.ready = true
		p.mu.Unlock()
		klog.FromContext(ctx).Info("A new process stands by, and will take over when this one is stopped")
		_, err = channel.Await[signal](other)
	}
	s.answer <- err
	if err != nil {
		other.Interrupt()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.standby = nil
	}
}

// HasStandby reports whether a process is ready to take over from this one.
func (p *Process) HasStandby() bool { return p.readyStandby() != nil }

func (p *Process) readyStandby() *standby {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.standby == nil || !p.standby.ready {
		return nil
	}
	return p.standby
}

// Successor is a hand-over that has begun.
type Successor struct {
	link.Sender
	name  string // of the hand-over's socket
	began time.Time
}

// Begin sends the listeners to the standby. It returns nil if there is none that answers.
// Otherwise the caller closes its listeners, writes its state and calls Finish.
func (p *Process) Begin(ctx context.Context) *Successor {
	s := p.readyStandby()
	if s == nil {
		return nil
	}
	logger, began := klog.FromContext(ctx), time.Now()
	logger.Info("Handing over")
	err := say(s.channel)
	if err == nil {
		select {
		case err = <-s.answer:
		case <-time.After(answerTimeout):
			err = errors.New("it does not answer")
		}
	}
	if err != nil {
		s.channel.Interrupt()
		logger.Info("Cannot hand over to the new process", "cause", err)
		return nil
	}
	p.mu.Lock()
	p.left = true
	p.mu.Unlock()
	p.sendListeners(s.channel, true)
	return &Successor{Sender: link.Sender{Channel: s.channel}, name: p.name, began: began}
}

// Finish returns once the new process serves, or has failed to say so.
func (s *Successor) Finish(ctx context.Context) {
	defer s.Channel.Close()
	_ = say(s.Channel)
	if channel.Read[signal](s.Channel); s.Channel.Err() != nil {
		klog.FromContext(ctx).Error(s.Channel.Err(), "The new process did not say that it took over; streams may have been reset")
		return
	}
	connections, streams := s.Left()
	klog.FromContext(ctx).Info("Handed over; draining", "took", time.Since(s.began).Round(time.Millisecond), "links", connections, "streams", streams)
}

// Drain waits until nothing passes through this process any more, or for timeout, and cuts
// what is left. own counts the program's open streams, which include those on links.
// It does not wait once no process is active on this host, as after an uninstall.
func (s *Successor) Drain(ctx context.Context, timeout time.Duration, own func() int) {
	var connections, streams int
	_ = wait.PollUntilContextTimeout(ctx, retryPause, timeout, true, func(context.Context) (bool, error) {
		connections, streams = s.Left()
		streams = max(streams, own())
		return connections+streams == 0 || !s.followed(), nil
	})
	s.Close()
	klog.FromContext(ctx).Info("Drained", "streamsCut", streams, "linksLeftToResume", connections, "drainTimeout", timeout)
}

func (s *Successor) followed() bool {
	conn, err := net.Dial("unix", s.name)
	if err == nil {
		_ = conn.Close()
	}
	return !errors.Is(err, syscall.ECONNREFUSED)
}
