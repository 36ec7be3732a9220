package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// Start runs a program on the host until Stop or the end of the lab. Its output goes to Log(name).
func (h *Host) Start(name, program string, args ...string) error {
	return h.detach(name, h.Command(context.Background(), program, args...))
}

// Log returns the file that holds a daemon's output.
func (h *Host) Log(name string) string { return h.Path("log", name+".log") }

// detach starts cmd in a session of its own, so that it outlives this process if the lab is kept.
func (h *Host) detach(name string, cmd *exec.Cmd) error {
	log, err := os.OpenFile(h.Log(name), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr, cmd.Dir = log, log, "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("starting %s on %s: %w", name, h.Name, err)
	}
	identity := fmt.Sprintln(cmd.Process.Pid, startTime(cmd.Process.Pid))
	go cmd.Wait() //nolint:errcheck // This only reaps it; why it ended is in its log.
	return os.WriteFile(h.Path(name+".daemon"), []byte(identity), 0o600)
}

// PID returns the process ID of a daemon that Start started on a plain host.
func (h *Host) PID(name string) (int, error) {
	pid, _, err := h.daemon(name)
	return pid, err
}

func (h *Host) daemon(name string) (pid int, started string, err error) {
	identity, err := os.ReadFile(h.Path(name + ".daemon"))
	if err == nil {
		_, err = fmt.Sscan(string(identity), &pid, &started)
	}
	if err != nil {
		return 0, "", fmt.Errorf("reading the PID of %s: %w", name, err)
	}
	return pid, started, nil
}

// Stop kills a daemon that Start started, if it still runs.
func (h *Host) Stop(ctx context.Context, name string) error {
	pid, started, err := h.daemon(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	// On a node the daemon is nsenter's child. It goes first, so that nsenter
	// reaps it, and nsenter's end shows that its ports are free.
	return Await(ctx, name+" to end", func(context.Context) error {
		if now := startTime(pid); now == gone || now != started {
			return nil
		}
		victims := descendants(pid)
		if len(victims) == 0 || h.record().Node == nil {
			victims = []int{-pid}
		}
		for _, victim := range victims {
			_ = syscall.Kill(victim, syscall.SIGKILL) // The next round shows whether it worked.
		}
		return errors.New("still running")
	})
}

// stat returns the fields of /proc/PID/stat that follow the name, or nil.
func stat(pid int) []string {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return nil
	}
	return strings.Fields(string(data[strings.LastIndexByte(string(data), ')')+1:]))
}

const gone = "gone"

// startTime tells a process from a later one with its PID, or returns gone. A
// zombie is not gone while another of its threads may still hold its sockets.
func startTime(pid int) string {
	const state, threads, started = 0, 17, 19
	if fields := stat(pid); len(fields) > started && (fields[state] != "Z" || fields[threads] != "1") {
		return fields[started]
	}
	return gone
}

func descendants(ancestor int) []int {
	const parentField = 1
	children := map[string][]int{}
	entries, _ := os.ReadDir("/proc") // Whatever could be read will do.
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if fields := stat(pid); len(fields) > parentField {
				children[fields[parentField]] = append(children[fields[parentField]], pid)
			}
		}
	}
	found := []int{ancestor}
	for i := 0; i < len(found); i++ {
		found = append(found, children[strconv.Itoa(found[i])]...)
	}
	return found[1:]
}

// DaemonLogs returns the last lines from each daemon and from the apiserver's pod.
func (l *Lab) DaemonLogs(lines int) string {
	daemons, _ := filepath.Glob(l.Path("hosts", "*", "log", "*.log")) // The patterns are well formed.
	pods, _ := filepath.Glob(l.ControlPlane().Path("log", "pods", "kube-system_*", "*", "*.log"))
	var out strings.Builder
	for _, file := range append(daemons, pods...) {
		if data, err := os.ReadFile(file); err == nil && len(data) > 0 {
			fmt.Fprintf(&out, "--- %s\n%s\n", file, Tail(string(data), lines))
		}
	}
	return out.String()
}

// Tail returns the last lines of text.
func Tail(text string, lines int) string {
	all := strings.Split(strings.TrimRight(text, "\n"), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}
