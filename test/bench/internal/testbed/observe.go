package testbed

import (
	"os"
	"os/exec"
)

// Observe returns a process that was started elsewhere. Only its CPU time and
// resident memory can be asked for.
func Observe(pid int) *Process { return &Process{cmd: &exec.Cmd{Process: &os.Process{Pid: pid}}} }
