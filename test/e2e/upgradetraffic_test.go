//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"culvert.dev/culvert/test/lab"
)

// What must not notice an upgrade.

// keepTrying calls try at a steady pace, without waiting for the last, until stop. Every call must succeed.
// Only so many run at once: on two busy cores, containerd's queue of processes to start would else grow for ever.
func keepTrying(t *testing.T, what string, pace time.Duration, try func() error) (stop func()) {
	const shown, atOnce = 5, 6
	var tries sync.WaitGroup
	var failures atomic.Int64
	ctx, cancel := context.WithCancel(t.Context())
	tries.Go(func() {
		count, began, running := 0, time.Now(), make(chan struct{}, atOnce)
		for tick := time.Tick(pace); ctx.Err() == nil; <-tick {
			count++
			running <- struct{}{}
			tries.Go(func() {
				defer func() { <-running }()
				began := time.Now()
				if err := try(); err != nil && t.Context().Err() == nil && failures.Add(1) <= shown {
					fail(t, fmt.Errorf("%s at %s failed after %s: %w", what, began.Format(time.StampMilli), time.Since(began), err))
				}
			})
		}
		t.Logf("%s was tried %d times in %s, and failed %d", what, count, time.Since(began).Round(time.Second), failures.Load())
	})
	t.Cleanup(tries.Wait)
	return func() {
		cancel()
		tries.Wait()
	}
}

// execThroughAPIServer is tryExec without the cost of starting kubectl, and without its second try.
func execThroughAPIServer(t *testing.T, node string) func() error {
	config := cluster.Config()
	config.NextProtos = []string{"http/1.1"}
	transport, err := rest.TransportFor(config)
	check(t, err)
	url := fmt.Sprintf("%s/api/v1/namespaces/default/pods/%s/exec?stdout=true&command=cat&command=/www/index.html", config.Host, lab.PodOn(node))
	return func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return err
		}
		request.Header = http.Header{
			"Connection": {"Upgrade"}, "Upgrade": {"websocket"}, "Sec-Websocket-Version": {"13"},
			"Sec-Websocket-Key": {"AAAAAAAAAAAAAAAAAAAAAA=="}, "Sec-Websocket-Protocol": {"v5.channel.k8s.io"},
		}
		response, err := transport.RoundTrip(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		context.AfterFunc(ctx, func() { response.Body.Close() })
		frames, _ := io.ReadAll(response.Body) // A server's frames are not masked, and the last has the exit status.
		return contains(strings.ToValidUTF8(string(frames), "?"), "hello from "+node+"\n", `"Success"`)
	}
}

// exec runs a command by the kubelet's own interface, for the ways that the lab's one apiserver does not take.
func (c *hostCaller) exec() error {
	container := lab.BusyboxPod("", "").Spec.Containers[0].Name
	response, err := c.client.Post(fmt.Sprintf("https://%s:%d/run/default/%s/%s?cmd=cat+/www/index.html", c.node, kubeletPort, lab.PodOn(c.node), container), "", nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	out, err := io.ReadAll(response.Body)
	return greeting(c.node, string(out), err)
}

// openStreams is one exec, one followed log, one port-forward and one copy, all on one node.
type openStreams struct {
	shell     *liveShell
	log       followedLog
	forwarded func() error
	copy      fileCopy
	hurry     func()
}

func startStreams(t *testing.T, node string) *openStreams {
	t.Helper()
	bench := newWorkbench(t, node)
	s := &openStreams{shell: openLiveShell(t, node), log: bench.follow(t), forwarded: forwardToEcho(t, node)}
	s.copy, s.hurry = bench.slowDownload(t)
	s.goOn(t)
	return s
}

// goOn checks that each still carries data, and has lost none.
func (s *openStreams) goOn(t *testing.T) {
	t.Helper()
	s.shell.converse(t)
	s.log.awaitMore(t)
	check(t, s.forwarded())
	s.copy.awaitMore(t)
}

func (s *openStreams) finish(t *testing.T) {
	t.Helper()
	s.goOn(t)
	s.hurry()
	s.copy.finish(t)
}

// forwardToEcho opens one connection by port-forward. The function that it returns checks that random bytes come back on that.
func forwardToEcho(t *testing.T, node string) (echo func() error) {
	t.Helper()
	pod := lab.BusyboxPod("echo", node, "nc", "-ll", "-p", "7000", "-e", "cat")
	runPod(t, pod)
	line := startKubectl(t, "port-forward", pod.Name, ":7000").expect(t, "Forwarding from 127.0.0.1:")
	conn, err := cluster.ControlPlane().DialContext(t.Context(), "tcp", strings.Fields(line)[2])
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	var turn sync.Mutex
	return func() error {
		turn.Lock()
		defer turn.Unlock()
		sent, got := make([]byte, 16<<10), make([]byte, 16<<10)
		rand.Read(sent)
		conn.SetDeadline(time.Now().Add(20 * time.Second))
		_, err := conn.Write(sent)
		if err == nil {
			_, err = io.ReadFull(conn, got)
		}
		if err == nil && !bytes.Equal(got, sent) {
			return errors.New("other bytes came back")
		}
		return err
	}
}

// slowDownload copies to a slow reader until hurry, so that it lasts, and every buffer on its way is full.
func (w workbench) slowDownload(t *testing.T) (c fileCopy, hurry func()) {
	t.Helper()
	s := w.newSample(t, 384<<20)
	result, pipe := sample{s.path + "-down", s.sum}, s.path+"-pipe"
	check(t, syscall.Mkfifo(pipe, 0o600))
	from, err := os.OpenFile(pipe, os.O_RDWR, 0) // To read alone, it would wait for kubectl.
	check(t, err)
	to, err := os.Create(result.path)
	check(t, err)
	slow, hurry := context.WithCancel(t.Context())
	context.AfterFunc(t.Context(), func() { from.Close() })
	go func() {
		defer to.Close()
		for tick := time.Tick(30 * time.Millisecond); slow.Err() == nil; <-tick {
			io.CopyN(to, from, 64<<10)
		}
		io.Copy(to, from)
	}()
	return fileCopy{startActivity(t, "the copy from the pod", cluster.Kubectl(t.Context(), "cp", w.inPod(s), pipe)), result}, hurry
}
