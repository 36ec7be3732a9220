package latest

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestASlowFollowerSeesTheNewestValue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var value Value[int]
		var seen []int
		value.Follow(ctx, func(n int) {
			if seen = append(seen, n); n == 0 {
				value.Set(1)
				value.Set(2)
			}
		})
		if !slices.Equal(seen, []int{0, 2}) {
			t.Errorf("saw %v", seen)
		}
	})
}
