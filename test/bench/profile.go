package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/bench/internal/testbed"
)

// profileKind is a path under /debug/pprof/.
type profileKind string

const (
	cpuProfile  profileKind = "profile?seconds=1"
	heapProfile profileKind = "heap?gc=1"
)

// profile starts to fetch a profile from Culvert's server and agent, if the run
// asks for profiles. Each round writes its own files; pprof adds them up.
func (b *bench) profile(ctx context.Context, t *tunnel, kind profileKind, label string) (wait func() error) {
	var fetches errgroup.Group
	if b.profiles == "" || t.name != report.Subject {
		return fetches.Wait
	}
	save := func(side string, host *testbed.Host, port int) {
		fetches.Go(func() error {
			data, err := get(ctx, host, fmt.Sprintf("http://127.0.0.1:%d/debug/pprof/%s", port, kind))
			if err != nil {
				return err
			}
			if err := os.MkdirAll(b.profiles, 0o755); err != nil {
				return err
			}
			name := fmt.Sprintf("%s-%s-%s.pprof", side, strings.ReplaceAll(label, " ", "-"), time.Now().Format("150405"))
			return os.WriteFile(filepath.Join(b.profiles, name), data, 0o644)
		})
	}
	save("server", t.Cloud, metricsPort)
	save("agent", t.Edge, agentHealthPort)
	return fetches.Wait
}

// get returns the body of a page on host.
func get(ctx context.Context, host *testbed.Host, url string) ([]byte, error) {
	client := http.Client{Timeout: openLimit, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return host.Dial(ctx, net.Dialer{}, address)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return body, err
}
