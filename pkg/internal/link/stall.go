package link

import "time"

// Data from a caller that has closed in good order is still delivered, unless the target reads
// nothing for this long. The short timeout applies while other streams need the place.
const stallTimeout, shortStallTimeout = 5 * time.Minute, 10 * time.Second

var errCallerGone = &Error{CodeAborted, "the caller has gone, and the target does not read what it left"}

// watchProgress checks each second that the target still reads, until the join ends. copied is
// how much had reached the target at the time since.
func (j *join) watchProgress(copied int64, since time.Time) {
	time.AfterFunc(time.Second, func() {
		j.mu.Lock()
		ending := j.ending
		j.mu.Unlock()
		timeout, connected := j.stallLimit()
		switch now := j.toTarget.copied.Load(); {
		case ending:
		case now != copied || !connected: // An outage is no fault of the target's.
			j.watchProgress(now, time.Now())
		case time.Since(since) < timeout:
			j.watchProgress(copied, since)
		default:
			j.fail(errCallerGone)
		}
	})
}

func (j *join) stallLimit() (timeout time.Duration, connected bool) {
	crowded, connected := j.budget.underLoad(), true
	if st := j.target.stream; st != nil {
		st.session.mu.Lock()
		defer st.session.mu.Unlock()
		crowded, connected = st.session.crowded(), st.session.state == Connected
	}
	if crowded {
		return shortStallTimeout, connected
	}
	return stallTimeout, connected
}
