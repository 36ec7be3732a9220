package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"culvert.dev/culvert/test/bench/internal/testbed"
)

// direction is the way that bulk data flows.
type direction string

const (
	fromEdge direction = "from the edge"
	toEdge   direction = "to the edge"
)

func directions() []direction { return []direction{fromEdge, toEdge} }

func (d direction) ends(s stream) (writer, reader net.Conn) {
	if d == fromEdge {
		return s.edge, s.cloud
	}
	return s.cloud, s.edge
}

// blockSize is odd, so that a buffer that a tunnel loses or repeats shifts the
// pattern.
const blockSize = 256<<10 - 1

// bulk is streams that carry bytes as fast as they will go.
type bulk struct {
	block    []byte // what each writer repeats
	sent     atomic.Int64
	received atomic.Int64
	failure  atomic.Pointer[error]
	streams  []stream
	copies   sync.WaitGroup
}

func newBulk() *bulk {
	b := &bulk{block: make([]byte, blockSize)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(b.block) // It never fails.
	return b
}

// add starts a flow on s, which b then owns. Its reader stalls once stall is
// closed; that may be nil.
func (b *bulk) add(s stream, d direction, stall <-chan struct{}) {
	b.streams = append(b.streams, s)
	writer, reader := d.ends(s)
	b.copies.Go(func() {
		for {
			if _, err := writer.Write(b.block); err != nil {
				return // The reader reports a broken stream.
			}
			b.sent.Add(blockSize)
		}
	})
	b.copies.Go(func() {
		if err := b.read(reader, stall); err != nil {
			b.failure.CompareAndSwap(nil, &err)
		}
	})
}

// read checks only the first and last byte of each read, so as to leave the
// processors to the tunnel.
func (b *bulk) read(reader net.Conn, stall <-chan struct{}) error {
	buffer := make([]byte, blockSize)
	for offset := 0; ; {
		select {
		case <-stall:
			return nil
		default:
		}
		n, err := reader.Read(buffer)
		if err != nil {
			return fmt.Errorf("a stream broke after %d bytes: %w", offset, err)
		}
		if buffer[0] != b.block[offset%blockSize] || buffer[n-1] != b.block[(offset+n-1)%blockSize] {
			return fmt.Errorf("a stream carried wrong bytes after %d", offset)
		}
		offset += n
		b.received.Add(int64(n))
	}
}

// startBulk opens count streams, and then starts them all.
func startBulk(ctx context.Context, t *tunnel, d direction, count int) (*bulk, error) {
	streams, err := t.openMany(ctx, count)
	if err != nil {
		return nil, err
	}
	b := newBulk()
	for _, s := range streams {
		b.add(s, d, nil)
	}
	return b, nil
}

// rate returns the bytes received per second while during runs.
func (b *bulk) rate(during func() error) (float64, error) {
	start, before := time.Now(), b.received.Load()
	err := during()
	rate := float64(b.received.Load()-before) / time.Since(start).Seconds()
	return rate, errors.Join(err, b.err())
}

func (b *bulk) rateOver(ctx context.Context, d time.Duration) (float64, error) {
	return b.rate(func() error { return testbed.Sleep(ctx, d) })
}

// awaitBlocked returns once the writers have got nothing through for a while,
// so that every buffer on the way is full.
func (b *bulk) awaitBlocked(ctx context.Context, while time.Duration) error {
	for range 30 {
		before := b.sent.Load()
		if err := testbed.Sleep(ctx, while); err != nil || b.sent.Load() == before {
			return err
		}
	}
	return errors.New("the tunnel goes on taking bytes that nobody reads")
}

func (b *bulk) err() error {
	if err := b.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (b *bulk) stop() {
	for _, s := range b.streams {
		s.close()
	}
	b.copies.Wait()
}

// echo sends back what it reads, until the connection ends.
func echo(conn net.Conn) {
	buffer := make([]byte, 4096)
	for {
		n, err := conn.Read(buffer)
		if err != nil {
			return
		}
		if _, err := conn.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// shell is a stream whose edge end echoes, as a terminal does.
type shell struct{ stream }

func openShell(ctx context.Context, t *tunnel) (shell, error) {
	s, err := t.open(ctx)
	if err == nil {
		go echo(s.edge)
	}
	return shell{s}, err
}

// keystroke returns the time that a few bytes take there and back.
func (s shell) keystroke(limit time.Duration) (time.Duration, error) {
	start, key := time.Now(), make([]byte, 32)
	if err := s.cloud.SetDeadline(start.Add(limit)); err != nil {
		return 0, err
	}
	if _, err := s.cloud.Write(key); err != nil {
		return 0, err
	}
	_, err := io.ReadFull(s.cloud, key)
	return time.Since(start), err
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func mebibytes(bytes int64) float64 { return float64(bytes) / (1 << 20) }
