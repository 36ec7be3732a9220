// Package e2e tests Culvert in a real cluster. Its tests have the build tag
// e2e; those that take minutes also have the tag long, and names that start
// with TestLong.
//
// All tests share one lab, one at a time. Each starts from the baseline: the
// chart installed with no values, one replica on cloud-1, every agent linked,
// and an apiserver that dials kubelets by address and verifies them. Helpers
// that change any of this undo it when the test ends.
package e2e
