// Package latest shares a changing value among goroutines. Readers see only
// the newest value, so a burst of changes merges and nothing queues.
package latest

import (
	"context"
	"sync"
)

// Value holds the newest T. The zero Value holds T's zero value.
type Value[T any] struct {
	mu      sync.Mutex
	value   T
	changed chan struct{}
}

// Set replaces the value and wakes those who watch it.
func (v *Value[T]) Set(value T) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.value = value
	if v.changed != nil {
		close(v.changed)
		v.changed = nil
	}
}

// Get returns the value.
func (v *Value[T]) Get() T {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.value
}

// Watch returns the value and a channel that the next Set closes.
func (v *Value[T]) Watch() (T, <-chan struct{}) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.changed == nil {
		v.changed = make(chan struct{})
	}
	return v.value, v.changed
}

// Follow calls apply with the value now and after changes, until ctx ends.
func (v *Value[T]) Follow(ctx context.Context, apply func(T)) {
	for {
		value, changed := v.Watch()
		apply(value)
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// Bell asks one goroutine to look again. Rings merge until it does.
type Bell chan struct{}

// NewBell returns a silent bell.
func NewBell() Bell { return make(Bell, 1) }

// Ring never blocks.
func (b Bell) Ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}
