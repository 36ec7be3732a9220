//go:build e2e

package e2e

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/test/lab"
)

// What people keep running while the network misbehaves: a shell, a followed log and a copy.

// An activity is a kubectl that runs until it ends by itself, or the test does.
type activity struct {
	name  string
	ended chan struct{}
	err   error // set before ended is closed

	mu     sync.Mutex
	output strings.Builder
}

// startActivity collects whichever of cmd's outputs have no other use.
func startActivity(t *testing.T, name string, cmd *exec.Cmd) *activity {
	t.Helper()
	a := &activity{name: name, ended: make(chan struct{})}
	if cmd.Stderr = a; cmd.Stdout == nil {
		cmd.Stdout = a
	}
	check(t, cmd.Start())
	go func() {
		a.err = cmd.Wait()
		close(a.ended)
	}()
	t.Cleanup(func() { <-a.ended })
	return a
}

func (a *activity) Write(p []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.output.Write(p)
}

func (a *activity) printed() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.output.String()
}

func (a *activity) hasEnded() bool {
	select {
	case <-a.ended:
		return true
	default:
		return false
	}
}

// await waits for a sign of progress, and fails if kubectl ends first.
func (a *activity) await(t *testing.T, progress func() error) time.Duration {
	t.Helper()
	return eventually(t, a.name, func() error {
		if a.hasEnded() {
			t.Fatalf("%s ended early (error: %v):\n%s", a.name, a.err, lab.Tail(a.printed(), 10))
		}
		return progress()
	})
}

// awaitEnd waits for kubectl to end, and returns its error.
func (a *activity) awaitEnd(t *testing.T, patience time.Duration) error {
	t.Helper()
	select {
	case <-a.ended:
	case <-time.After(patience):
		t.Fatalf("%s still runs after %s:\n%s", a.name, patience, lab.Tail(a.printed(), 10))
	}
	if a.err != nil {
		return fmt.Errorf("%s: %w: %s", a.name, a.err, lab.Tail(a.printed(), 10))
	}
	return nil
}

// A liveShell is "kubectl exec -it" on a terminal. It counts the lines that it
// is given, so one that is lost or repeated gives a wrong answer.
type liveShell struct {
	*activity
	keyboard io.Writer
	asked    int
}

func openLiveShell(t *testing.T, node string) *liveShell {
	t.Helper()
	keyboard, terminal := openTerminal(t)
	defer terminal.Close()

	cmd := cluster.Kubectl(t.Context(), "exec", "-it", lab.PodOn(node), "--", "sh")
	cmd.Stdin = terminal
	s := &liveShell{activity: startActivity(t, "the shell on "+node, cmd), keyboard: keyboard}
	s.await(t, func() error { return contains(s.printed(), "# ") })
	s.converse(t)
	return s
}

func (s *liveShell) ask(t *testing.T) {
	t.Helper()
	s.asked++
	_, err := io.WriteString(s.keyboard, "echo \"answer $((n+=1)).\"\r")
	check(t, err)
}

func (s *liveShell) awaitAnswer(t *testing.T) time.Duration {
	t.Helper()
	took := s.await(t, func() error { return contains(s.printed(), fmt.Sprintf("answer %d.", s.asked)) })
	if printed := s.printed(); strings.Count(printed, "\nanswer ") != s.asked {
		t.Fatalf("%s was asked %d times, and printed:\n%s", s.name, s.asked, printed)
	}
	return took
}

func (s *liveShell) converse(t *testing.T) time.Duration {
	t.Helper()
	s.ask(t)
	return s.awaitAnswer(t)
}

// A workbench is a pod that logs 1, 2, 3 and so on, and shares a folder with the test.
type workbench struct {
	pod, folder string
}

// lingeringTar ends only when its file has arrived. Kubernetes can lose the last
// output of a command that ends sooner, with or without a tunnel; see docs/outages.md.
const lingeringTar = `#!/bin/sh
/bin/tar "$@" || exit
[ "$1" != cf ] || until [ "$(stat -c %s "$3")" = "$(stat -c %s "$3-down" 2>/dev/null)" ]; do sleep 0.1; done
`

func newWorkbench(t *testing.T, node string) workbench {
	t.Helper()
	folder, err := os.MkdirTemp(cluster.Host(node).Path(), "workbench-")
	check(t, err)
	undo(t, func(context.Context) error { return os.RemoveAll(folder) })
	check(t, os.WriteFile(filepath.Join(folder, "tar"), []byte(lingeringTar), 0o755))
	pod := lab.BusyboxPod(filepath.Base(folder), node, "sh", "-c", `while echo $((i+=1)); do sleep 0.25; done`)
	pod.Spec.Volumes = []corev1.Volume{{Name: "shared", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: folder}}}}
	pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "shared", MountPath: "/shared"}}
	pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "PATH", Value: "/shared:/bin"}}
	runPod(t, pod)
	return workbench{pod.Name, folder}
}

// A followedLog is "kubectl logs -f" on a workbench.
type followedLog struct{ *activity }

func (w workbench) follow(t *testing.T) followedLog {
	t.Helper()
	return followedLog{startActivity(t, "the followed log", cluster.Kubectl(t.Context(), "logs", "-f", w.pod))}
}

// awaitMore waits for new lines, and checks that none so far is missing or repeated.
func (l followedLog) awaitMore(t *testing.T) {
	t.Helper()
	want := strings.Count(l.printed(), "\n") + 2
	l.await(t, func() error { return contains(l.printed(), fmt.Sprintf("\n%d\n", want)) })
	for i, line := range strings.Split(l.printed(), "\n")[:want] {
		if line != strconv.Itoa(i+1) {
			t.Fatalf("line %d of the followed log is %q", i+1, line)
		}
	}
}

// A sample is a file in a workbench's folder, and the checksum that it should have.
type sample struct {
	path string
	sum  [sha256.Size]byte
}

func (w workbench) newSample(t *testing.T, size int64) sample {
	t.Helper()
	file, err := os.CreateTemp(w.folder, "sample-")
	check(t, err)
	hash := sha256.New()
	_, err = io.CopyN(io.MultiWriter(file, hash), rand.Reader, size)
	check(t, errors.Join(err, file.Close()))
	return sample{file.Name(), [sha256.Size]byte(hash.Sum(nil))}
}

func (w workbench) inPod(s sample) string { return w.pod + ":/shared/" + filepath.Base(s.path) }

// A fileCopy is "kubectl cp" on its way to making a sample.
type fileCopy struct {
	*activity
	result sample
}

func (w workbench) upload(t *testing.T, s sample, environment ...string) fileCopy {
	t.Helper()
	result := sample{s.path + "-up", s.sum}
	cmd := cluster.Kubectl(t.Context(), "cp", s.path, w.inPod(result))
	cmd.Env = append(cmd.Env, environment...)
	return fileCopy{startActivity(t, "the copy to the pod", cmd), result}
}

func (w workbench) download(t *testing.T, s sample, environment ...string) fileCopy {
	t.Helper()
	result := sample{s.path + "-down", s.sum}
	cmd := cluster.Kubectl(t.Context(), "cp", w.inPod(s), result.path)
	cmd.Env = append(cmd.Env, environment...)
	return fileCopy{startActivity(t, "the copy from the pod", cmd), result}
}

func (c fileCopy) arrived() int64 {
	info, err := os.Stat(c.result.path)
	if err != nil {
		return 0
	}
	return info.Size()
}

// awaitMore waits until the copy, still under way, has grown.
func (c fileCopy) awaitMore(t *testing.T) {
	t.Helper()
	want := c.arrived() + 128<<10
	c.await(t, func() error {
		if got := c.arrived(); got < want {
			return fmt.Errorf("%d bytes have arrived, want %d", got, want)
		}
		return nil
	})
}

// finish waits for the copy, and compares checksums.
func (c fileCopy) finish(t *testing.T) {
	t.Helper()
	if err := c.awaitEnd(t, 10*time.Minute); err != nil {
		t.Errorf("after %d bytes, %v", c.arrived(), err)
		return
	}
	file, err := os.Open(c.result.path)
	check(t, err)
	defer file.Close()
	hash := sha256.New()
	size, err := io.Copy(hash, file)
	check(t, err)
	if got := [sha256.Size]byte(hash.Sum(nil)); got != c.result.sum {
		t.Errorf("%s has %d bytes with checksum %x, want %x", c.name, size, got, c.result.sum)
	}
}
