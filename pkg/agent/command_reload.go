package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/wait"

	"culvert.dev/culvert/pkg/internal/daemon"
)

// reloadTimeout is under the 90 s that systemd allows.
const reloadTimeout = time.Minute

// newReloadCommand does for a systemd unit what Kubernetes does for a DaemonSet.
func newReloadCommand() *cobra.Command {
	return &cobra.Command{
		Use:                "reload [the agent's flags]",
		Short:              "For systemd's ExecReload: start a new agent, and stop the old one once the new one can take over",
		DisableFlagParsing: true,
		RunE:               func(command *cobra.Command, flags []string) error { return reload(command.Context(), flags) },
	}
}

func reload(ctx context.Context, flags []string) error {
	old, err := strconv.Atoi(os.Getenv("MAINPID"))
	if err != nil || old <= 1 {
		return errors.New("$MAINPID names no agent; use systemctl reload culvert-agent")
	}
	systemd, err := new(net.Dialer).DialContext(ctx, "unixgram", os.Getenv("NOTIFY_SOCKET"))
	if err != nil {
		return fmt.Errorf("cannot reach systemd (%w); the unit needs NotifyAccess=exec, AF_UNIX in RestrictAddressFamilies, and one restart", err)
	}
	defer systemd.Close()
	fresh, err := startStandby(ctx, flags)
	if err != nil {
		return fmt.Errorf("the old agent goes on, as the new one %w; see journalctl -u culvert-agent", err)
	}
	if _, err := fmt.Fprintf(systemd, "MAINPID=%d", fresh.Pid); err != nil {
		return errors.Join(err, fresh.Kill())
	}
	return syscall.Kill(old, syscall.SIGTERM)
}

// startStandby returns an agent that has shown it can take over, and outlives this process.
func startStandby(ctx context.Context, flags []string) (*os.Process, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("was not found: %w", err)
	}
	dir, err := os.MkdirTemp("", "culvert-reload")
	if err != nil {
		return nil, fmt.Errorf("has no place to report in: %w", err)
	}
	defer os.RemoveAll(dir)
	started := filepath.Join(dir, "started")
	agent := exec.Command(program, flags...)
	agent.Stdout, agent.Stderr, agent.Env = os.Stdout, os.Stderr, append(os.Environ(), daemon.StartedVariable+"="+started)
	if err := agent.Start(); err != nil {
		return nil, fmt.Errorf("did not start: %w", err)
	}
	ctx, exited := context.WithCancelCause(ctx)
	defer exited(nil)
	go func() {
		_ = agent.Wait() // ProcessState says how.
		exited(fmt.Errorf("ended with %s", agent.ProcessState))
	}()
	if wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, reloadTimeout, false, func(context.Context) (bool, error) {
		_, err := os.Stat(started)
		return err == nil, nil
	}) == nil {
		return agent.Process, nil
	}
	_ = agent.Process.Kill() // It may have ended.
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return nil, fmt.Errorf("could not link within %s", reloadTimeout)
}
