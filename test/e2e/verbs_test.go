//go:build e2e

package e2e

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"culvert.dev/culvert/test/lab"
)

// testVerbs tries, on a node, everything for which the apiserver dials a kubelet.
func testVerbs(t *testing.T, node string) {
	pod := lab.PodOn(node)

	t.Run("exec passes stdin, its end, and the exit code", func(t *testing.T) {
		cmd := cluster.Kubectl(t.Context(), "exec", "--stdin", pod, "--", "sh", "-c", "tr a-z A-Z; exit 7")
		cmd.Stdin = strings.NewReader("culvert\n")
		out, err := cmd.Output()
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 7 || string(out) != "CULVERT\n" {
			t.Errorf("got %q and %v, want CULVERT and exit status 7", out, err)
		}
	})

	t.Run("exec with a terminal", func(t *testing.T) {
		keyboard, terminal := openTerminal(t)
		check(t, unix.IoctlSetWinsize(int(terminal.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 31, Col: 97}))
		cmd := cluster.Kubectl(t.Context(), "exec", "--stdin", "--tty", pod, "--", "sh", "-c",
			`read -r word; for i in $(seq 200); do [ "$(stty size)" = "31 97" ] && break; sleep 0.1; done; echo "$word $(stty size) $(tty)"`)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
		check(t, cmd.Start())
		terminal.Close()
		fmt.Fprintln(keyboard, "typed")
		screen, _ := io.ReadAll(keyboard) // A terminal's end is an error.
		check(t, errors.Join(cmd.Wait(), contains(string(screen), "typed 31 97 /dev/pts/")))
	})

	t.Run("attach and logs -f", func(t *testing.T) {
		talker := lab.BusyboxPod("talker", node, "sh", "-c", `echo started; while read -r line; do echo "heard $line"; done`)
		talker.Spec.Containers[0].Stdin = true
		runPod(t, talker)
		logs := startKubectl(t, "logs", "--follow", talker.Name)
		logs.expect(t, "started")
		attached := startKubectl(t, "attach", "--stdin", talker.Name)
		for _, word := range []string{"one", "two"} {
			fmt.Fprintln(attached.input, word)
			logs.expect(t, "heard "+word)
		}
		attached.expect(t, "heard two")
	})

	t.Run("cp both ways", func(t *testing.T) {
		sent, returned := filepath.Join(t.TempDir(), "sent"), filepath.Join(t.TempDir(), "returned")
		content := make([]byte, 8<<20)
		rand.NewChaCha8([32]byte{}).Read(content)
		check(t, os.WriteFile(sent, content, 0o600))
		kubectl(t, "cp", sent, pod+":/tmp/copy")
		kubectl(t, "cp", pod+":/tmp/copy", returned)
		check(t, contains(kubectl(t, "exec", pod, "--", "sh", "-c", "sha256sum /tmp/copy && rm /tmp/copy"), fmt.Sprintf("%x", sha256.Sum256(content))))
		got, err := os.ReadFile(returned)
		if err != nil || sha256.Sum256(got) != sha256.Sum256(content) {
			t.Errorf("what came back differs: %d bytes of %d, error %v", len(got), len(content), err)
		}
	})

	t.Run("port-forward", func(t *testing.T) {
		line := startKubectl(t, "port-forward", pod, ":8080").expect(t, "Forwarding from 127.0.0.1:")
		for range 3 {
			page, err := get(cluster.ControlPlane(), "http://"+strings.Fields(line)[2])
			check(t, greeting(node, page, err))
		}
	})
}

// openTerminal returns both ends of a new pseudo-terminal.
func openTerminal(t *testing.T) (keyboard, terminal *os.File) {
	t.Helper()
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { keyboard.Close() })
	check(t, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(keyboard.Fd()), unix.TIOCGPTN)
	check(t, err)
	terminal, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	return keyboard, terminal
}
