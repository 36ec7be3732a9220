package testbed

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Process is a program running on a Host.
type Process struct {
	// Forks makes CPU and memory count the process's living descendants too.
	Forks bool

	host   *Host
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// Start runs a program on the host, appending its output to the file log.
func (h *Host) Start(log, program string, args ...string) (*Process, error) {
	output, err := os.OpenFile(log, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer output.Close()

	cmd := exec.Command(program, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")} // No proxy settings, no Go runtime settings.
	cmd.Stdout, cmd.Stderr = output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	// The vde tools stop at the end of their input, so it stays open.
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := h.Do(cmd.Start); err != nil {
		return nil, err
	}
	p := &Process{host: h, cmd: cmd, log: log, exited: make(chan struct{})}
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // Err reports it.
	}()
	return p, nil
}

// Kill ends the process and waits for it.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It may be gone already.
	<-p.exited
}

// Err is nil while the process runs. Later it tells how it ended.
func (p *Process) Err() error {
	select {
	case <-p.exited:
		return fmt.Errorf("%s: %s", p.cmd.ProcessState, p.lastWords())
	default:
		return nil
	}
}

// lastWords returns the end of the process's log.
func (p *Process) lastWords() string {
	log, _ := os.ReadFile(p.log) // Nothing to show is an answer too.
	return fmt.Sprintf("%s ends with:\n%s", filepath.Base(p.log), log[max(0, len(log)-1500):])
}

// total adds up a figure over all that counts as the process.
func (p *Process) total(pid int, read func(pid int) (int64, error)) (int64, error) {
	sum, err := read(pid)
	if err != nil || !p.Forks {
		return sum, errors.Join(err, p.Err())
	}
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
	for child := range strings.FieldsSeq(string(children)) {
		pid, _ := strconv.Atoi(child)
		more, childErr := p.total(pid, read)
		sum, err = sum+more, errors.Join(err, childErr)
	}
	return sum, err
}

// CPU returns the user and system time of all the process's threads so far.
func (p *Process) CPU() (time.Duration, error) {
	used, err := p.total(p.cmd.Process.Pid, func(pid int) (int64, error) {
		clock := int32(^pid<<3 | 2) // What clock_getcpuclockid(3) computes.
		var used unix.Timespec
		err := unix.ClockGettime(clock, &used)
		return used.Nano(), err
	})
	return time.Duration(used), err
}

// Resident returns the process's resident memory in bytes.
func (p *Process) Resident() (int64, error) { return p.memory("VmRSS:") }

// Anonymous returns the part of Resident that is not the program's file, and
// that the kernel therefore cannot drop.
func (p *Process) Anonymous() (int64, error) { return p.memory("RssAnon:") }

// PeakResident returns the most resident memory that the process ever had.
func (p *Process) PeakResident() (int64, error) { return p.memory("VmHWM:") }

func (p *Process) memory(field string) (int64, error) {
	return p.total(p.cmd.Process.Pid, func(pid int) (int64, error) {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if err != nil {
			return 0, err
		}
		_, value, _ := strings.Cut(string(status), field)
		var kib int64
		if _, err := fmt.Sscan(value, &kib); err != nil {
			return 0, fmt.Errorf("reading %s %w", field, err)
		}
		return kib << 10, nil
	})
}

// SocketMemory returns the bytes that the kernel holds or has set aside for the queues of the
// process's TCP sockets. A container's memory limit counts them too.
func (p *Process) SocketMemory() (int64, error) {
	var listing []byte
	err := p.host.Do(func() (err error) {
		listing, err = exec.Command("ss", "--tcp", "--numeric", "--memory", "--processes", "--oneline").Output()
		return err
	})
	if err != nil {
		return 0, fmt.Errorf("ss: %w", err)
	}
	var total int64
	for line := range strings.Lines(string(listing)) {
		if !strings.Contains(line, fmt.Sprintf("pid=%d,", p.cmd.Process.Pid)) {
			continue
		}
		_, memory, _ := strings.Cut(line, "skmem:")
		var received, reserved, unsent, skip int64
		if _, err := fmt.Sscanf(memory, "(r%d,rb%d,t%d,tb%d,f%d,w%d", &received, &skip, &skip, &skip, &reserved, &unsent); err != nil {
			return 0, fmt.Errorf("reading ss's line %q: %w", line, err)
		}
		total += received + reserved + unsent
	}
	return total, nil
}
