package daemon

import (
	"fmt"
	"io"
	"time"

	"culvert.dev/culvert/pkg/internal/socket"
)

// modprobeTimeout bounds the wait for the host's modprobe, which the kernel runs.
const modprobeTimeout = 5 * time.Second

// LoadBBR is socket.LoadBBR with that bound.
func LoadBBR() error {
	loaded := make(chan error, 1)
	go func() { loaded <- socket.LoadBBR() }()
	select {
	case err := <-loaded:
		return err
	case <-time.After(modprobeTimeout):
		return fmt.Errorf("the host's modprobe took over %s", modprobeTimeout)
	}
}

// TryBBR is the work of an init container. Links work without BBR, so it only
// tells out how it went, and neither fails nor holds up the pod.
func TryBBR(out io.Writer) {
	if err := LoadBBR(); err != nil {
		fmt.Fprintf(out, "BBR is not loaded, so links will be slow on a lossy line: %v; run \"modprobe tcp_bbr\" on the host\n", err)
		return
	}
	fmt.Fprintln(out, "BBR is loaded.")
}
