package server

import (
	"io"
	"sync"
	"testing"
	"time"

	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/internal/transport"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

// lossyWriter holds up some writes, as a lost packet does, and all of them while stop is locked.
type lossyWriter struct {
	io.Writer
	stop   *sync.RWMutex
	writes int
}

func (w *lossyWriter) Write(p []byte) (int, error) {
	w.stop.RLock()
	defer w.stop.RUnlock()
	time.Sleep(3 * time.Millisecond)
	if w.writes++; w.writes%16 == 0 {
		time.Sleep(60 * time.Millisecond)
	}
	return w.Writer.Write(p)
}

func TestAShellPassesACopyThatIsHeldUp(t *testing.T) {
	for _, via := range []string{statusapi.ViaLinkPort, statusapi.ViaAPIServer} {
		t.Run(via, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "owner", "other")
			owner := r.replicas[0]
			s := r.startSite(nil, nil)
			way, address := s.port, s.port.address
			if via == statusapi.ViaAPIServer {
				way, address = s.behindAPIServer, s.apiserver
			}
			s.ways.Set([]transport.Address{address})
			var stop sync.RWMutex
			way.lossy.Store(&stop)
			way.later.Store(r.replicas[1])
			way.to.Set(owner)
			r.awaitVia(s, via)

			shell, bulk := r.open(owner, "a", "a"), r.open(owner, "a", "a")
			go io.Copy(io.Discard, bulk)
			go func() {
				for block, err := make([]byte, 64<<10), error(nil); err == nil; {
					_, err = bulk.Write(block)
				}
			}()
			r.await("the second connection to be relayed", func() bool { return r.replicas[1].links.Relays() > 0 })
			r.await("an echo while the first connection stands still", func() bool {
				stop.Lock()
				thaw := time.AfterFunc(300*time.Millisecond, stop.Unlock)
				testkit.Check(t, echo(shell))
				if !thaw.Stop() {
					return false
				}
				stop.Unlock()
				return true
			})
			if owner.held(links.Node("a")) == nil || r.replicas[1].sessions() > 0 {
				t.Error("the second connection was taken for a link")
			}
		})
	}
}
