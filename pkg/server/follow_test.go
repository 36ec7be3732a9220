package server

import (
	"testing"
	"time"
)

func TestAStoppingReplicaHurriesOnlyAgentsThatCanMove(t *testing.T) {
	o := &options{shutdownGrace: 3 * time.Second}
	for _, tc := range []struct {
		others   int
		draining bool
		want     time.Duration
	}{
		{0, false, 9 * time.Second},
		{0, true, 9 * time.Second},
		{2, false, 3 * time.Second},
		{2, true, 1500 * time.Millisecond},
	} {
		if got := o.spread(9000, tc.others, tc.draining); got != tc.want {
			t.Errorf("%d other replicas, draining %v: got %s, want %s", tc.others, tc.draining, got, tc.want)
		}
	}
}
