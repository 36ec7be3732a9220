package fleet

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

// Outcome is what became of a barrage's requests.
type Outcome struct {
	Requests int
	Failures []error
	Longest  time.Duration
}

// StartBarrage asks random nodes through random sockets at a steady pace, each
// request regardless of the last. finish returns once the last has ended.
func StartBarrage(ctx context.Context, nodes []Node, pace time.Duration, sockets ...string) (finish func() Outcome) {
	var (
		asking  sync.WaitGroup
		mu      sync.Mutex
		outcome Outcome
	)
	ask := func() {
		began := time.Now()
		err := Ask(ctx, sockets[rand.N(len(sockets))], nodes[rand.N(len(nodes))], 1<<10)
		mu.Lock()
		defer mu.Unlock()
		outcome.Requests++
		outcome.Longest = max(outcome.Longest, time.Since(began))
		if err != nil {
			outcome.Failures = append(outcome.Failures, err)
		}
	}
	running, cease := context.WithCancel(ctx)
	asking.Go(func() {
		for tick := time.Tick(pace); ; {
			select {
			case <-running.Done():
				return
			case <-tick:
				asking.Go(ask)
			}
		}
	})
	return func() Outcome {
		cease()
		asking.Wait()
		return outcome
	}
}
