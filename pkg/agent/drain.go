package agent

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/memberapi"
)

const (
	// drainPause is also the time that the hub's replicas have to stop sending streams.
	drainPause = 500 * time.Millisecond
	// An agent stays this long without the hub's word: at first, and after it has had that once.
	firstPatience, laterPatience = 2 * time.Second, 10 * time.Second
)

// Drain has the hub send new streams to the member's other agents. It returns when the open
// ones have ended, after timeout, or once the hub no longer says that others are replacing this
// one, which an older hub never says. Run must go on meanwhile.
func (a *Agent) Drain(ctx context.Context, timeout time.Duration) {
	logger, began := klog.FromContext(ctx), time.Now()
	logger.Info("Stopping", "streams", a.streams.open.Load())
	for leaveAt := began.Add(firstPatience); time.Now().Before(leaveAt) && time.Since(began) < timeout; {
		if session, err := a.client.Linked(); err == nil {
			_ = session.Notify(link.Meta{memberapi.DrainKey: "true"}) // The next may arrive.
		}
		time.Sleep(drainPause)
		if a.toldToStay.Swap(false) {
			leaveAt = time.Now().Add(laterPatience)
		}
		if a.streams.open.Load() == 0 {
			break
		}
	}
	logger.Info("Drained", "after", time.Since(began).Round(100*time.Millisecond), "streamsCut", a.streams.open.Load())
}
