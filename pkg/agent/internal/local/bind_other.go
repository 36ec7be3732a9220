//go:build !linux

package local

import "syscall"

func deferPort(syscall.RawConn) error { return nil }
