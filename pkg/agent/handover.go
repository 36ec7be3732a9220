package agent

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"culvert.dev/culvert/pkg/internal/handover"
	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/protocol"
)

// dialPatience is how long a hand-over waits for the streams whose targets are being dialled.
const dialPatience = time.Second

// standBy returns once this agent is its node's only one that may link, or false if stop ends first.
func (a *Agent) standBy(stop, serving context.Context) bool {
	defer a.standingBy.Store(false)
	tookOver, err := a.options.process.StandBy(stop, handover.Standby{
		Credentials: a.options.Identity,
		Prove:       a.client.Try,
		Prepare: func(context.Context) error {
			a.standingBy.Store(true)
			a.greeted(protocol.Greeting{}) // So no outage is reported, and the startup probe passes.
			return nil
		},
		Receive: func(from *link.Receiver) {
			a.streams.joins.Receive(from, a.streams.resume)
			a.client.Receive(serving, from)
		},
	})
	if tookOver != nil {
		tookOver()
	}
	return err == nil
}

// handOver returns when a new agent has taken over and this one has drained, or at once if none stands by.
func (a *Agent) handOver(ctx context.Context) {
	to := a.options.process.Begin(ctx)
	if to == nil {
		return
	}
	a.options.process.Close()
	a.client.Hold()
	_ = wait.PollUntilContextTimeout(ctx, 5*time.Millisecond, dialPatience, false, func(context.Context) (bool, error) {
		return int(a.streams.open.Load()) == a.streams.joins.Len(), nil
	})
	a.streams.joins.Send(&to.Sender)
	a.client.Send(&to.Sender)
	to.Finish(ctx)
	to.Drain(ctx, a.options.drainTimeout, func() int { return int(a.streams.open.Load()) })
}
