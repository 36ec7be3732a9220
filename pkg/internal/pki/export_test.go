package pki

import (
	"crypto/tls"
	"time"
)

// SetWallClock must be called before Run.
func (h *Holder) SetWallClock(wall func() time.Time) { h.wall = wall }

// Held returns the certificate even if it is not valid.
func (h *Holder) Held() *tls.Certificate {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.held
}
