//go:build e2e && long

package e2e

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"culvert.dev/culvert/test/lab"
)

// The soak's streams. Each switches from HTTP to an echo, learns which node
// answered, and compares every byte that comes back with what it sent.

const (
	echoPort = 9400
	// plainLife is how long a stream at the HTTP door lasts. A replaced server cannot hand that over, but serves it to its end.
	plainLife = 15 * time.Second
)

func serveEcho(t *testing.T, node string) {
	t.Helper()
	serve(t, cluster.Host(node), fmt.Sprintf(":%d", echoPort), func(conn net.Conn) {
		from := bufio.NewReader(conn)
		if _, err := http.ReadRequest(from); err == nil {
			fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\nNode: %s\r\n\r\n", node)
			io.Copy(conn, from)
		}
	})
}

// A lane is one way from a replica's host to a node. It keeps one stream open,
// and starts a short one twice a second.
type lane struct {
	from, dial, host string
	node             string // empty if no node may answer

	mu       sync.Mutex
	answered []span    // the short streams that were echoed in full
	moved    time.Time // when the latest echo on the open stream was sent
	problem  error
}

type span struct{ began, ended time.Time }

func (l *lane) String() string { return l.host + " from " + l.from }

func (l *lane) note(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

// soakTraffic counts over all its runs.
type soakTraffic struct {
	seed  uint64
	lanes []*lane

	streams, bytes, wrongBytes, wrongNodes, broken atomic.Int64
	lastBreak                                      atomic.Pointer[error]
}

func newSoakTraffic(seed uint64, hosts ...string) *soakTraffic {
	s := &soakTraffic{seed: seed}
	for _, from := range hosts {
		own, shared := at(cluster.Host(lab.EdgeA).IPv4(), echoPort), at(cluster.Host(lab.EdgeB).IPv4(), echoPort)
		s.lanes = append(s.lanes, &lane{from: from, dial: own, host: own, node: lab.EdgeA}, &lane{from: from, dial: shared, host: shared})
		for _, node := range edgeNodes {
			s.lanes = append(s.lanes, &lane{from: from, dial: at(cluster.Host(from).IPv4(), httpPort), host: fmt.Sprintf("%s:%d", node, echoPort), node: node})
		}
	}
	return s
}

// run sends traffic until stop is called.
func (s *soakTraffic) run(t *testing.T) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	every := func(period time.Duration, do func()) {
		running.Go(func() {
			for tick := time.Tick(period); ctx.Err() == nil; <-tick {
				do()
			}
		})
	}
	for _, l := range s.lanes {
		every(500*time.Millisecond, func() { running.Go(func() { s.shortStream(ctx, l) }) })
		if l.node != "" {
			every(250*time.Millisecond, func() { s.longStream(ctx, l) })
		}
	}
	t.Cleanup(running.Wait)
	return func() {
		cancel()
		running.Wait()
	}
}

func (s *soakTraffic) shortStream(ctx context.Context, l *lane) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	began := time.Now()
	stream, err := s.open(ctx, l)
	if err == nil {
		err = stream.echo(128 << 10)
	}
	l.note(func() {
		if err != nil {
			l.problem = err
		} else {
			l.answered = append(l.answered, span{began, time.Now()})
		}
	})
}

func (s *soakTraffic) longStream(ctx context.Context, l *lane) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := s.open(ctx, l)
	if err != nil {
		return
	}
	began, plain := time.Now(), l.dial != l.host
	for tick := time.Tick(100 * time.Millisecond); !plain || time.Since(began) < plainLife; <-tick {
		sent := time.Now()
		if err := stream.echo(32 << 10); ctx.Err() != nil {
			return
		} else if err != nil {
			s.broken.Add(1)
			s.lastBreak.Store(new(fmt.Errorf("%s at %s: %w", l, time.Now().Format(time.StampMilli), err)))
			return
		}
		l.note(func() { l.moved = sent })
	}
}

type echoStream struct {
	*soakTraffic
	conn   net.Conn
	from   io.Reader
	random *rand.ChaCha8
}

// open returns a stream that is closed when ctx ends.
func (s *soakTraffic) open(ctx context.Context, l *lane) (*echoStream, error) {
	conn, err := cluster.Host(l.from).DialContext(ctx, "tcp", l.dial)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n", l.host)
	from := bufio.NewReader(conn)
	response, err := http.ReadResponse(from, nil)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		refusal, _ := io.ReadAll(response.Body)
		return nil, errors.New(string(refusal))
	}
	if node := response.Header.Get("Node"); node != l.node {
		s.wrongNodes.Add(1)
		return nil, fmt.Errorf("%s answered", node)
	}
	var seed [32]byte
	binary.BigEndian.PutUint64(seed[:], s.seed)
	binary.BigEndian.PutUint64(seed[8:], uint64(s.streams.Add(1)))
	return &echoStream{s, conn, from, rand.NewChaCha8(seed)}, nil
}

// echo sends up to so many bytes, and checks those that come back.
func (e *echoStream) echo(most uint64) error {
	sent := make([]byte, 1+e.random.Uint64()%most)
	e.random.Read(sent)
	go e.conn.Write(sent)
	got := make([]byte, len(sent))
	n, err := io.ReadFull(e.from, got)
	e.bytes.Add(int64(n))
	if !bytes.Equal(got[:n], sent[:n]) {
		for i := range n {
			if got[i] != sent[i] {
				e.wrongBytes.Add(1)
			}
		}
	}
	return err
}

// recovered waits until every lane has carried a stream begun after the given
// time, and every open stream has moved or been replaced. It returns how long
// the first took.
func (s *soakTraffic) recovered(t *testing.T, since time.Time) (took time.Duration) {
	t.Helper()
	for _, l := range s.lanes {
		if l.node == "" {
			continue
		}
		eventually(t, l.String(), func() error {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.answered = slices.DeleteFunc(l.answered, func(s span) bool { return s.began.Before(since) })
			switch {
			case len(l.answered) == 0:
				return errors.Join(errors.New("no new stream was answered"), l.problem)
			case l.moved.Before(since):
				return errors.New("the open stream neither moves nor ends")
			}
			took = max(took, l.answered[0].ended.Sub(since))
			return nil
		})
	}
	return took
}
