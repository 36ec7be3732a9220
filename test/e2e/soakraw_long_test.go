//go:build e2e && long

package e2e

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
)

// The soak's transfers without framing. As with netcat, an end of file is all
// that says "complete", so one that comes early is data lost in silence.

const (
	downloadPort, uploadPort = 9401, 9402

	rawSize, rawPieces = 200_000, 20
	rawPause           = 100 * time.Millisecond // between pieces, so that faults find transfers under way
	receipt            = "stored"
)

// rawTraffic counts over all its runs.
type rawTraffic struct {
	hosts   []string
	tunnels map[string]netip.Addr // by node

	downloads, uploads, cut, bad atomic.Int64
	firstBad                     atomic.Pointer[string]
	lastCut                      atomic.Pointer[cutTransfer]
}

type cutTransfer struct {
	began time.Time
	story string
}

// rawContent differs by node, so that a transfer to the wrong one shows.
func rawContent(node string) []byte {
	content := make([]byte, rawSize)
	rand.NewChaCha8(sha256.Sum256([]byte(node))).Read(content)
	return content
}

func newRawTraffic(t *testing.T, hosts ...string) *rawTraffic {
	t.Helper()
	r := &rawTraffic{hosts: hosts, tunnels: map[string]netip.Addr{}}
	for _, node := range edgeNodes {
		eventually(t, node+"'s tunnel address", func() error {
			addresses, err := nodeDNS(t).lookup(t, node, dns.TypeA)
			if len(addresses) != 2 {
				return fmt.Errorf("it resolves to %v (error: %v)", addresses, err) //nolint:errorlint // err may be nil
			}
			r.tunnels[node] = addresses[0]
			return nil
		})
		content := rawContent(node)
		serve(t, cluster.Host(node), fmt.Sprint(":", downloadPort), func(conn net.Conn) { sendSlowly(conn, content) })
		serve(t, cluster.Host(node), fmt.Sprint(":", uploadPort), func(conn net.Conn) {
			if r.receive(conn, content, "an upload to "+node) {
				io.WriteString(conn, receipt)
			} else {
				abort(conn)
			}
		})
	}
	return r
}

// abort closes without an end of file, so that none is the test's own doing.
func abort(conn net.Conn) {
	conn.(*net.TCPConn).SetLinger(0)
	conn.Close()
}

func sendSlowly(conn net.Conn, content []byte) (sent bool) {
	for piece := range slices.Chunk(content, rawSize/rawPieces) {
		if _, err := conn.Write(piece); err != nil {
			abort(conn)
			return false
		}
		time.Sleep(rawPause)
	}
	return true
}

// receive reads to the end, and reports whether that was a clean one after exactly the wanted bytes.
func (r *rawTraffic) receive(conn net.Conn, want []byte, what string) bool {
	began := time.Now()
	got, err := io.ReadAll(conn)
	switch {
	case err != nil:
		r.lastCut.Store(&cutTransfer{began, fmt.Sprintf("%s ended at %s after %d of %d bytes: %v", what, time.Now().Format(time.StampMilli), len(got), len(want), err)})
		r.cut.Add(1)
	case !bytes.Equal(got, want):
		r.bad.Add(1)
		r.firstBad.CompareAndSwap(nil, new(fmt.Sprintf("%s ended cleanly at %s after %d of %d bytes, beginning %.40q",
			what, time.Now().Format(time.StampMilli), len(got), len(want), got)))
	default:
		return true
	}
	return false
}

// run keeps one transfer going each way between each host and node, until stop is called.
func (r *rawTraffic) run(t *testing.T) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, from := range r.hosts {
		for node, address := range r.tunnels {
			content, way := rawContent(node), node+" on "+from
			running.Go(func() {
				redial(ctx, from, at(address, downloadPort), func(conn net.Conn) {
					if r.receive(conn, content, "a download from "+way) {
						r.downloads.Add(1)
					}
				})
			})
			running.Go(func() {
				redial(ctx, from, at(address, uploadPort), func(conn net.Conn) {
					if sendSlowly(conn, content) && conn.(*net.TCPConn).CloseWrite() == nil && r.receive(conn, []byte(receipt), "the receipt from "+way) {
						r.uploads.Add(1)
					}
				})
			})
		}
	}
	t.Cleanup(running.Wait)
	return func() {
		cancel()
		running.Wait()
	}
}

// redial hands one connection after another to use, until ctx ends.
func redial(ctx context.Context, from, address string, use func(net.Conn)) {
	for tick := time.Tick(250 * time.Millisecond); ctx.Err() == nil; <-tick {
		attempt, cancel := context.WithTimeout(ctx, 30*time.Second)
		if conn, err := cluster.Host(from).DialContext(attempt, "tcp", address); err == nil {
			context.AfterFunc(attempt, func() { abort(conn) })
			use(conn)
		}
		cancel()
	}
}

func (r *rawTraffic) report(t *testing.T) {
	t.Logf("without framing: %d downloads and %d uploads were whole, %d transfers ended in an error, and %d ended cleanly but were not whole",
		r.downloads.Load(), r.uploads.Load(), r.cut.Load(), r.bad.Load())
	if first := r.firstBad.Load(); first != nil {
		t.Errorf("the first of those: %s", *first)
	}
	if r.downloads.Load() == 0 || r.uploads.Load() == 0 {
		t.Error("some direction carried nothing")
	}
}
