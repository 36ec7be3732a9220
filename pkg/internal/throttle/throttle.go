// Package throttle keeps a repeating fault from flooding the log or the API.
package throttle

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// Repeats lets each key through once a period, and only so many keys in that
// time. Its memory is bounded by that number.
type Repeats struct {
	period time.Duration
	most   int

	mu     sync.Mutex
	passed map[string]time.Time
}

// New returns a throttle that passes at most most keys in any period.
func New(period time.Duration, most int) *Repeats {
	return &Repeats{period: period, most: most, passed: map[string]time.Time{}}
}

// Allow reports whether key may be reported now, and counts it if so.
func (r *Repeats) Allow(key string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	if at, ok := r.passed[key]; ok && now.Sub(at) < r.period {
		return false
	}
	maps.DeleteFunc(r.passed, func(_ string, at time.Time) bool { return now.Sub(at) >= r.period })
	if len(r.passed) >= r.most {
		return false
	}
	r.passed[key] = now
	return true
}

// Gist drops the digits, so that errors that differ in a port or a duration look alike.
func Gist(text string) string {
	return string(slices.DeleteFunc([]byte(text), func(c byte) bool { return '0' <= c && c <= '9' }))
}
