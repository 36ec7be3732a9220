//go:build e2e

package e2e

import (
	"testing"

	"culvert.dev/culvert/test/lab"
)

func TestSmoke(t *testing.T) {
	begin(t)
	reach(t, lab.EdgeA, lab.Cloud1, lab.Cloud2)
}
