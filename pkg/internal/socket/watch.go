package socket

import (
	"sync"
	"time"
)

const firstLook, rarestLook = 20 * time.Millisecond, time.Second

// Watch notices that a peer has hung up while nobody reads its socket, and so
// nobody would be told. It looks less often as that goes on, and needs no goroutine.
type Watch struct {
	socket Socket
	hungUp func()

	mu      sync.Mutex
	on, due bool
	pause   time.Duration
	timer   *time.Timer
}

// Watch returns a watch that is off. While it is on and the peer has hung up, it
// calls hungUp at each look. Both directions having ended counts as hanging up.
func (s Socket) Watch(hungUp func()) *Watch { return &Watch{socket: s, hungUp: hungUp} }

// Start turns the watch on. It is cheap enough to call around every write.
func (w *Watch) Start() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.on, w.pause = w.socket.Exists(), firstLook
	w.schedule()
}

// Stop turns it off, but does not wait for a look that has begun.
func (w *Watch) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.on = false
}

func (w *Watch) schedule() {
	switch {
	case !w.on || w.due:
		return
	case w.timer == nil:
		w.timer = time.AfterFunc(w.pause, w.look)
	default:
		w.timer.Reset(w.pause)
	}
	w.due = true
}

func (w *Watch) look() {
	w.mu.Lock()
	on := w.on
	w.due, w.pause = false, min(2*w.pause, rarestLook)
	w.schedule()
	w.mu.Unlock()
	if on && w.socket.HungUp() {
		w.hungUp()
	}
}
