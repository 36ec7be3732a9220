//go:build !linux

package local

import "syscall"

func tuneSocket(string, string, syscall.RawConn) error { return nil }
