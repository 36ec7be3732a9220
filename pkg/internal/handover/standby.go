package handover

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/throttle"
)

const (
	// maxAttempts is how often an active process may fail to answer before it is passed over.
	maxAttempts = 4
	// unusedLifetime is how long a listener that came with the state waits to be asked for.
	unusedLifetime = 10 * time.Second
)

var (
	errBusy   = errors.New("another process stands by already")
	errFormat = errors.New("its state has another format")
)

// Standby is what a program does while another process is active.
type Standby struct {
	Credentials pki.Credentials
	// Prove returns nil if this process could serve. It is called until it does, and paces itself.
	Prove func(context.Context) error
	// Prepare opens the listeners. Its error ends StandBy.
	Prepare func(context.Context) error
	// Receive reads what the old process writes.
	Receive func(*link.Receiver)
}

// StandBy returns once this process is the active one, with the old one's state or without.
// With it, the caller calls serving as soon as it serves.
func (p *Process) StandBy(ctx context.Context, s Standby) (serving func(), err error) {
	logger, repeats := klog.FromContext(ctx), throttle.New(time.Minute, 5)
	for attempts := 0; attempts < maxAttempts && !p.Claim(); pause(ctx) {
		var old *channel.Channel
		if err = s.Prove(ctx); err == nil {
			if old, err = p.attach(ctx, s.Credentials); err != nil && !errors.Is(err, errBusy) {
				attempts++
			}
		}
		switch {
		case old != nil:
			if serving, err := p.takeOver(ctx, old, s); serving != nil || err != nil {
				return serving, err
			}
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, errFormat), attempts == maxAttempts:
			logger.Info("Cannot take over from the process that runs here, so its streams will end; starting afresh", "cause", err)
			attempts = maxAttempts
		case repeats.Allow(throttle.Gist(err.Error())):
			logger.Info("Not ready to take over; the process that runs here goes on", "cause", strings.ReplaceAll(err.Error(), "\n", "; "))
		}
	}
	p.nowActive()
	return nil, ctx.Err()
}

func (p *Process) attach(ctx context.Context, credentials pki.Credentials) (*channel.Channel, error) {
	conn, err := net.DialUnix("unix", &net.UnixAddr{Name: "@culvert-standby-" + rand.Text()}, &net.UnixAddr{Name: p.name})
	if err != nil {
		return nil, err
	}
	old, err := authenticate(ctx, conn, tls.Client(conn, pki.HandoverTLS(credentials, callerName(conn.LocalAddr()))))
	if err != nil {
		return nil, err
	}
	switch offered := channel.Read[offer](old); {
	case old.Err() != nil:
	case offered.Format != p.format:
		old.Fail(fmt.Errorf("%w: %d, and this release reads %d", errFormat, offered.Format, p.format))
	case offered.Busy:
		old.Fail(errBusy)
	}
	if p.receiveListeners(old); old.Err() != nil {
		old.Close()
		return nil, old.Err()
	}
	p.nowOffered()
	return old, nil
}

// takeOver returns nothing if the old process ends without handing over.
func (p *Process) takeOver(ctx context.Context, old *channel.Channel, s Standby) (serving func(), err error) {
	logger := klog.FromContext(ctx)
	defer func() {
		if serving == nil {
			old.Close()
		}
	}()
	if err := s.Prepare(ctx); err != nil {
		return nil, err
	}
	old.Fail(say(old))
	logger.Info("Standing by to take over when the process that runs here is stopped")
	stopWaiting := context.AfterFunc(ctx, old.Interrupt)
	_, err = channel.Await[signal](old)
	if !stopWaiting() {
		return nil, ctx.Err()
	}
	old.Fail(err)

	began, receiver := time.Now(), &link.Receiver{Channel: old}
	if say(old) == nil {
		logger.Info("Taking over")
		p.receiveListeners(old)
		s.Receive(receiver)
		channel.Read[signal](old)
	}
	if err := receiver.Start(); err != nil {
		logger.Info("The old process did not hand over; starting afresh", "cause", err)
		p.dropUnused()
		return nil, nil
	}
	_, _ = p.claim() // It takes the inherited socket. Serve tries again if none came.
	p.nowActive()
	time.AfterFunc(unusedLifetime, p.dropUnused)
	return func() {
		_ = say(old) // The old process needs no answer if it has died.
		old.Close()
		logger.Info("Took over", "took", time.Since(began).Round(time.Millisecond))
	}, nil
}
