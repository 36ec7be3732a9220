package throttle

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestRepeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		repeats := New(time.Minute, 2)
		passes := func(keys ...string) []string {
			return slices.DeleteFunc(keys, func(key string) bool { return !repeats.Allow(key) })
		}
		if got := passes("a", "a", "b", "c"); !slices.Equal(got, []string{"a", "b"}) {
			t.Errorf("at first %v passed", got)
		}
		time.Sleep(time.Minute - time.Second)
		if got := passes("a", "c"); len(got) != 0 {
			t.Errorf("within the period %v passed", got)
		}
		time.Sleep(time.Second)
		if got := passes("c", "a", "b"); !slices.Equal(got, []string{"c", "a"}) {
			t.Errorf("after the period %v passed", got)
		}
	})
}
