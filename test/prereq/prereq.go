// Package prereq skips tests that the machine cannot run. With CULVERT_NO_SKIP
// set, as in CI, such a test fails instead, so that no skip goes unseen.
//
// It serves Culvert's own tests, and its API may change in any release.
package prereq

import (
	"os"
	"os/exec"
	"testing"
)

// Root ends the test unless it runs as root.
func Root(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		lacks(t, "root")
	}
}

// Tools ends the test unless every named program is on PATH.
func Tools(t testing.TB, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			lacks(t, name+" on PATH")
		}
	}
}

func lacks(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CULVERT_NO_SKIP") != "" {
		t.Fatalf("needs %s, and CULVERT_NO_SKIP forbids skipping", what)
	}
	t.Skipf("needs %s", what)
}
