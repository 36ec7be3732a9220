//go:build !linux

package local

import "syscall"

func pickPortLate(string, string, syscall.RawConn) error { return nil }
