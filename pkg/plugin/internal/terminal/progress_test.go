package terminal

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlySlowWorkShowsProgress(t *testing.T) {
	for span, want := range map[time.Duration]string{time.Second: "", 11 * time.Second: strings.Repeat("Asking: 1 of 3\n", 2)} {
		synctest.Test(t, func(t *testing.T) {
			var log strings.Builder
			progress := StartProgress(&log)
			progress.Begin("Asking", 3)
			progress.Advance()
			time.Sleep(span)
			if progress.Stop(); log.String() != want {
				t.Errorf("after %s: got %q, want %q", span, log.String(), want)
			}
		})
	}
}
