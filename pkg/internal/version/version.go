// Package version tells which release of Culvert this binary is.
package version

// release is set by the linker.
var release = "devel"

// String returns the release, such as "0.1.0".
func String() string { return release }
