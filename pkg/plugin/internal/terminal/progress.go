package terminal

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"time"
)

// Progress tells what a slow command is doing. A quick one prints nothing. On a
// terminal it rewrites one line; elsewhere it adds a line now and then.
type Progress struct {
	ticking sync.WaitGroup
	stop    chan struct{}

	mu          sync.Mutex
	task        string
	done, total int
}

// StartProgress writes to out until Stop.
func StartProgress(out io.Writer) *Progress {
	p := &Progress{stop: make(chan struct{})}
	p.ticking.Go(func() {
		if Is(out) {
			p.rewrite(out)
			return
		}
		for p.tick(5 * time.Second) {
			fmt.Fprintln(out, p.line())
		}
	})
	return p
}

func (p *Progress) rewrite(out io.Writer) {
	width := 0
	for p.tick(500 * time.Millisecond) {
		line := p.line()
		fmt.Fprintf(out, "\r%-*s", width, line)
		width = len(line)
	}
	if width > 0 {
		fmt.Fprint(out, "\r"+strings.Repeat(" ", width)+"\r")
	}
}

func (p *Progress) tick(interval time.Duration) bool {
	select {
	case <-p.stop:
		return false
	case <-time.After(interval):
		return true
	}
}

func (p *Progress) line() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.total == 0 {
		return p.task + "..."
	}
	return fmt.Sprintf("%s: %d of %d", p.task, p.done, p.total)
}

// Begin names the next task, and how many parts it has if that is known.
func (p *Progress) Begin(task string, total int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.task, p.done, p.total = task, 0, total
}

// Advance counts one part as done.
func (p *Progress) Advance() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done++
}

// Stop clears the line. Call it once.
func (p *Progress) Stop() {
	close(p.stop)
	p.ticking.Wait()
}
