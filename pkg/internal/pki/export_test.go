package pki

import "time"

// SetWallClock must be called before Run.
func (h *Holder) SetWallClock(wall func() time.Time) { h.wall = wall }
