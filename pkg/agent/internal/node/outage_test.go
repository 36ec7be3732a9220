package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/statusapi"
)

type recorder struct {
	written chan *corev1.Event
}

func (r recorder) Update(_ context.Context, event *corev1.Event, _ metav1.UpdateOptions) (*corev1.Event, error) {
	r.written <- event
	return event, nil
}

func TestALongOutageCausesFewEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := recorder{written: make(chan *corev1.Event, 1000)}
		reporter := &OutageReporter{events: events, node: "shop"}
		go reporter.Run(t.Context(), nil)
		// fail has an attempt fail each second, and returns the Events of that time.
		fail := func(span time.Duration, cause func(second int) error) (written []*corev1.Event) {
			for second := range int(span.Seconds()) {
				reporter.Failed(cause(second))
				time.Sleep(time.Second)
			}
			for synctest.Wait(); len(events.written) > 0; {
				written = append(written, <-events.written)
			}
			return written
		}
		blocked := func(second int) error {
			return fmt.Errorf("from port %d: %w", second, &net.OpError{Op: "dial", Err: errors.New("timeout")})
		}

		for range 5 {
			if written := fail(9*time.Second, blocked); len(written) != 0 {
				t.Fatalf("a short outage was reported: %v", written)
			}
			reporter.Greeted(protocol.Greeting{})
			time.Sleep(time.Minute)
		}
		if written := fail(20*time.Minute, blocked); len(written) != 1 || written[0].Reason != statusapi.CannotDial || written[0].InvolvedObject.Name != "shop" {
			t.Fatalf("one cause gave %v", written)
		}
		if written := fail(30*time.Minute, blocked); len(written) != 1 {
			t.Fatalf("the report was renewed %d times before it expired, want once", len(written))
		}
		written := fail(time.Hour, func(second int) error { return fmt.Errorf("cause %c", 'a'+second%23) })
		if len(written) == 0 || len(written) > 8 || written[0].Reason != statusapi.CannotLink {
			t.Fatalf("an hour of ever new causes gave %d Events", len(written))
		}
	})
}
