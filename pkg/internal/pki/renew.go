package pki

import (
	"context"
	"crypto/tls"
	"fmt"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

const (
	// Timers do not follow the wall clock, so it is read this often.
	clockCheck = 2 * time.Second
	// A smaller difference is drift, or a process that was not scheduled.
	clockJump = 30 * time.Second
	// A certificate that is not valid yet is kept, as it is nearly always our clock
	// that is wrong. In case it was the signer's, another is requested after this long.
	notYetValidRetry = time.Hour
)

// Run renews the certificate whenever that is due, until ctx ends. Call it once.
func (h *Holder) Run(ctx context.Context) {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { h.watchClock(ctx) })

	for ctx.Err() == nil {
		wait, reason := h.nextRenewal()
		if wait <= 0 {
			h.renew(ctx, reason)
			continue
		}
		select {
		case <-ctx.Done():
		case <-h.wake:
		case <-time.After(min(wait, time.Minute)):
		}
	}
}

// watchClock notices when the clock jumps or the certificate becomes valid. It has
// its own goroutine, since a renewal may block for days.
func (h *Holder) watchClock(ctx context.Context) {
	var clock clockWatch
	ticker := time.NewTicker(clockCheck)
	defer ticker.Stop()
	for {
		jump := clock.jump(h.wall())
		jumped := jump.Abs() > clockJump
		if jumped {
			klog.FromContext(ctx).Info("The clock jumped; checking the certificate again", "by", jump.Round(time.Second))
		}

		h.mu.Lock()
		if jumped {
			h.backoffUntil = time.Time{}
			h.wakeRun()
		}
		h.notifyIfChanged()
		h.mu.Unlock()

		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

// notifyIfChanged closes h.changed if Current has a new, valid certificate. It needs h.mu.
func (h *Holder) notifyIfChanged() {
	usable := h.usable()
	if usable != nil && usable != h.notified {
		close(h.changed)
		h.changed = make(chan struct{})
	}
	h.notified = usable
}

func (h *Holder) nextRenewal() (wait time.Duration, reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.notYetValid(h.held) {
		if h.notYetValidSince.IsZero() {
			h.notYetValidSince = time.Now()
		}
		return min(time.Until(h.notYetValidSince.Add(notYetValidRetry)), clockCheck), "the certificate is still not valid"
	}
	h.notYetValidSince = time.Time{}

	wait, reason = 0, "there is none"
	if h.held != nil {
		wait, reason = h.routine.at.Sub(h.wall()), h.routine.reason
	}
	for _, sooner := range []renewal{h.outdated, h.forced} {
		if !sooner.at.IsZero() && time.Until(sooner.at) < wait {
			wait, reason = time.Until(sooner.at), sooner.reason
		}
	}
	return max(wait, time.Until(h.backoffUntil)), reason
}

// renew requests one certificate, and installs it or backs off.
func (h *Holder) renew(ctx context.Context, reason string) {
	logger := klog.FromContext(ctx)
	logger.Info("Requesting a certificate", "role", h.store.role, "reason", reason)
	policy := h.Trust().issuingPolicy()

	text, inherited, err := h.obtain(ctx)
	var issued *tls.Certificate
	if err == nil {
		if issued, err = h.store.parse(text); err != nil {
			err = fmt.Errorf("signer %s issued an unusable certificate: %w", h.store.role.SignerName(), err)
		}
	}
	if err != nil {
		if ctx.Err() == nil {
			h.backOff(ctx, err)
		}
		return
	}

	h.mu.Lock()
	h.notYetValidSince = time.Time{}
	noBetter := h.notYetValid(h.held) && h.notYetValid(issued)
	h.mu.Unlock()
	if noBetter {
		return
	}
	if err := h.store.save(text); err != nil {
		logger.Error(err, "Cannot store the certificate; it is in use, but a restart will need a new one")
	}
	logger.Info("Got a certificate", "role", h.store.role, "expires", stamp(issued.Leaf.NotAfter), "issuer", issued.Leaf.Issuer.CommonName)
	if inherited {
		h.installInherited(issued)
	} else if alreadyDue := h.install(issued, policy); alreadyDue {
		h.backOff(ctx, fmt.Errorf("a certificate issued just now ends at %s: this host's clock is ahead, most likely, "+
			"or else the CA is about to expire; check time synchronisation", stamp(issued.Leaf.NotAfter)))
	}
}

func (h *Holder) obtain(ctx context.Context) (text []byte, inherited bool, err error) {
	if h.issuer != nil {
		return h.issuer.Issue(ctx, h.setWaitingFor)
	}
	text, err = requestCertificate(ctx, h.client, h.store.role, h.store.node, h.setWaitingFor)
	return text, false, err
}

// installInherited takes a certificate that another holder got, perhaps before the trust
// changed. If the trust calls for a newer one, that renewal starts at once.
func (h *Holder) installInherited(issued *tls.Certificate) {
	h.install(issued, "")
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.outdated.at.IsZero() {
		h.outdated.at = time.Now()
	}
}

func (h *Holder) install(issued *tls.Certificate, requestedUnder string) (alreadyDue bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.requestedUnder, h.forced, h.waitingFor = requestedUnder, renewal{}, nil
	h.hold(issued)
	h.notifyIfChanged()
	alreadyDue = !h.wall().Before(h.routine.at)
	if !alreadyDue {
		h.failures.reset()
	}
	return alreadyDue
}

// backOff delays the next request after one that gave no usable certificate.
func (h *Holder) backOff(ctx context.Context, cause error) {
	h.mu.Lock()
	pause := h.failures.next()
	h.waitingFor, h.backoffUntil = cause, time.Now().Add(pause)
	h.notYetValidSince = time.Time{}
	h.mu.Unlock()
	klog.FromContext(ctx).Error(cause, "Got no usable certificate", "retryIn", pause.Round(time.Second))
}

func (h *Holder) setWaitingFor(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.waitingFor = cause
}
