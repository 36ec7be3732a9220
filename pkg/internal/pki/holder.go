package pki

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"
)

// HolderOptions say whose certificate a Holder keeps, and where.
type HolderOptions struct {
	Client CSRClient
	Role   Role
	// Name is the name of the node that this process runs on.
	Name string
	// Dir holds the certificate across restarts. Empty keeps it in memory only.
	Dir string
	// Issuer takes the place of Client and Dir for a member.
	Issuer Issuer
}

// Issuer gets and keeps the certificates of a holder that cannot file CSRs itself.
// Each comes as one text: the certificate and then its key, in PEM.
type Issuer interface {
	// Stored returns the certificate to start with, or nil.
	Stored() []byte
	// Issue returns a successor to the last one, waiting for as long as that
	// takes. Meanwhile it tells report what it waits for. An inherited one was
	// got by another holder, perhaps long ago, and is returned only once.
	Issue(ctx context.Context, report func(error)) (text []byte, inherited bool, err error)
}

// Holder keeps one certificate valid. It has at most one CSR open at a time,
// and calls the apiserver only while one is open.
type Holder struct {
	client CSRClient
	issuer Issuer // nil unless it takes client's place
	store  store
	// wall is the clock that certificates' dates are compared with. Pauses are
	// measured by time.Now's monotonic reading, which no one can set.
	wall func() time.Time
	wake chan struct{}

	mu         sync.RWMutex
	held       *tls.Certificate // May be expired, or not valid yet.
	trust      *Trust
	notified   *tls.Certificate // What Current returned at the last notifyIfChanged.
	changed    chan struct{}
	waitingFor error // What the latest request waits for, or failed on.

	routine          renewal   // Due because held nears its end.
	outdated         renewal   // Due because trust has a new CA or lifetime.
	forced           renewal   // Due because Renew was called.
	requestedUnder   string    // The trust's issuingPolicy when held was requested.
	backoffUntil     time.Time // No request starts earlier, whatever is due.
	notYetValidSince time.Time // Since when held has been known not to be valid yet.
	failures         backoff
	forcedBackoff    backoff
	nextForced       time.Time
}

// NewHolder loads the stored certificate, if it is usable. It fails only on bad options.
func NewHolder(ctx context.Context, options HolderOptions) (*Holder, error) {
	if options.Role != Agent && options.Role != Server && options.Role != Member {
		return nil, fmt.Errorf("unknown role %q", options.Role)
	}
	if faults := validation.IsDNS1123Subdomain(options.Name); len(faults) > 0 {
		return nil, fmt.Errorf("--node-name: %q is not a node's name: %s", options.Name, strings.Join(faults, "; "))
	}
	if options.Dir != "" {
		if err := os.MkdirAll(options.Dir, 0o700); err != nil {
			return nil, fmt.Errorf("--state-dir: %w", err)
		}
	}
	h := &Holder{
		client:        options.Client,
		issuer:        options.Issuer,
		store:         store{dir: options.Dir, role: options.Role, node: options.Name},
		wall:          time.Now,
		wake:          make(chan struct{}, 1),
		changed:       make(chan struct{}),
		failures:      backoff{first: 5 * time.Second, longest: 5 * time.Minute},
		forcedBackoff: backoff{first: 5 * time.Second, longest: 30 * time.Minute},
	}
	stored, err := h.load()
	switch {
	case err == nil:
		h.hold(stored)
		h.notified = h.usable()
	case !errors.Is(err, fs.ErrNotExist):
		klog.FromContext(ctx).Info("Replacing unusable stored state", "file", h.store.path(), "cause", err)
	}
	return h, nil
}

func (h *Holder) load() (*tls.Certificate, error) {
	if h.issuer == nil {
		return h.store.load()
	}
	text := h.issuer.Stored()
	if len(text) == 0 {
		return nil, fs.ErrNotExist
	}
	return h.store.parse(text)
}

// Current returns the certificate, or nil if none is valid by this host's clock.
func (h *Holder) Current() *tls.Certificate {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.usable()
}

// Trust returns what SetTrust was last given.
func (h *Holder) Trust() *Trust {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.trust
}

// Changed is closed when Current next returns a different, valid certificate.
// Call it before Current, so as to miss none.
func (h *Holder) Changed() <-chan struct{} {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.changed
}

// Waiting says why Current is nil and what to do about it, or returns nil. Its
// text changes only when the cause does.
func (h *Holder) Waiting() error {
	h.mu.RLock()
	defer h.mu.RUnlock()
	switch {
	case h.usable() != nil:
		return nil
	case h.notYetValid(h.held):
		return fmt.Errorf("the certificate is not valid until %s: this host's clock is behind, most likely; check time synchronisation",
			stamp(h.held.Leaf.NotBefore))
	}
	state := "no certificate yet"
	if h.held != nil {
		state = "the certificate expired at " + stamp(h.held.Leaf.NotAfter)
	}
	if h.waitingFor == nil {
		return errors.New(state + ": requesting one from the apiserver")
	}
	return fmt.Errorf("%s: %w", state, h.waitingFor)
}

// SetTrust replaces the trust. If that names a new issuer, the Holder renews at
// a random time soon; if it drops the certificate's CA, at once.
func (h *Holder) SetTrust(trust *Trust) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.trust = trust
	h.checkAgainstTrust()
	h.wakeRun()
}

// Renew asks for a new certificate because a peer refused one, unless that has
// been replaced since. The first call acts at once; while calls keep coming,
// renewals grow further apart.
func (h *Holder) Renew(refused *tls.Certificate, reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.held == nil || h.held != refused || !h.forced.at.IsZero() {
		return
	}
	at := time.Now()
	if at.Before(h.nextForced) {
		at = h.nextForced
	} else if at.Sub(h.nextForced) > max(h.forcedBackoff.last, time.Minute) {
		h.forcedBackoff.reset()
	}
	h.forced, h.nextForced = renewal{at, reason}, at.Add(h.forcedBackoff.next())
	h.wakeRun()
}

func (h *Holder) wakeRun() {
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

// The methods below need h.mu.

func (h *Holder) usable() *tls.Certificate {
	if h.held == nil || h.notYetValid(h.held) || h.wall().After(h.held.Leaf.NotAfter) {
		return nil
	}
	return h.held
}

func (h *Holder) notYetValid(certificate *tls.Certificate) bool {
	return certificate != nil && h.wall().Before(certificate.Leaf.NotBefore)
}

func (h *Holder) hold(certificate *tls.Certificate) {
	h.held = certificate
	h.routine = renewal{renewalTime(certificate.Leaf), "the certificate is near or past its end"}
	h.outdated = renewal{}
	h.checkAgainstTrust()
}

func (h *Holder) checkAgainstTrust() {
	if h.held == nil || h.trust == nil {
		return
	}
	reason, spread := h.trust.renewalReason(h.held.Leaf)
	switch {
	// If held was requested under this very policy, it is the trust that is out
	// of date, and asking again would bring the same.
	case reason == "" || h.trust.issuingPolicy() == h.requestedUnder:
		h.outdated = renewal{}
	case reason != h.outdated.reason:
		h.outdated = renewal{time.Now().Add(randomUpTo(spread)), reason}
	}
}
