package link

const (
	initialWindow = 64 << 10
	maxWindow     = 16 << 20
	// maxLinkGrowth keeps one peer from taking a large process's whole budget.
	maxLinkGrowth = 32 << 20
	maxCreditStep = 512 << 10
)

// linkBudget is one session's account with the process's budget.
type linkBudget struct {
	*Budget
	growth int // the sum of its windows' growth
}

// window is the receiving side of a stream's flow control. It grows while the
// sender runs out of credit although the reader keeps up, and shrinks when the
// reader lags or memory is short. Always, size = allowed + held + owed.
type window struct {
	budget  *linkBudget
	size    int
	allowed int // the peer may still send this much
	held    int // received, not yet consumed
	owed    int // consumed, not yet credited

	starved bool
	stale   int // bytes still to come that were sent before the peer knew of the last growth
}

func newWindow(budget *linkBudget) window {
	return window{budget: budget, size: initialWindow, allowed: initialWindow}
}

func (w *window) growth() int { return w.size - initialWindow }

// receive reports whether the peer had credit for n bytes.
func (w *window) receive(n int, starved bool) bool {
	if n > w.allowed {
		return false
	}
	w.allowed -= n
	w.held += n
	w.starved = w.starved || starved && n > w.stale
	w.stale = max(0, w.stale-n)
	return true
}

// consume reports whether enough is now owed to be worth a credit frame.
func (w *window) consume(n int) bool {
	lagging := w.held > w.size/4*3 && w.held > 2*n
	w.held -= n
	w.owed += n
	switch {
	case w.starved && w.held == 0:
		w.grow()
	case lagging || w.growth() > 2*w.budget.free():
		cut := min(n/2, w.growth())
		w.owed -= cut
		w.shrink(cut)
	}
	return w.owed >= min(w.size/4, maxCreditStep)
}

func (w *window) grow() {
	want := w.size
	if w.size < 1<<20 {
		want *= 3
	}
	granted := w.budget.share(min(want, maxWindow-w.size, maxLinkGrowth-w.budget.growth), w.growth())
	w.starved, w.stale = false, w.allowed+w.owed
	w.budget.growth += granted
	w.size += granted
	w.owed += granted
}

func (w *window) shrink(n int) {
	w.size -= n
	w.budget.growth -= n
	w.budget.refund(n)
}

// credit returns what to put in a credit frame.
func (w *window) credit() int {
	n := w.owed
	w.allowed += n
	w.owed = 0
	return n
}

// release takes back credit that the peer has no use for, if it had that much.
func (w *window) release(n int) bool {
	if n > w.allowed || n > w.growth() {
		return false
	}
	w.allowed -= n
	w.stale = 0
	w.shrink(n)
	return true
}

func (w *window) close() { w.shrink(w.growth()) }
