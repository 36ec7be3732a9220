package testbed

import (
	"context"
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

const segmentSize = 1448

// startRelay listens on the edge host and carries each connection to server,
// on the cloud host, at the path's rate and delay. All connections share one
// bottleneck in each direction.
func (s *Site) startRelay(ctx context.Context, server string) (string, error) {
	l, err := s.Edge.Listen(ctx, net.ListenConfig{Control: s.path.narrowSocket}, s.EdgeIP.String()+":0")
	if err != nil {
		return "", err
	}
	up, down := newBottleneck(s.path), newBottleneck(s.path)
	s.Serve(l, func(edge net.Conn) {
		defer edge.Close()
		time.Sleep(s.path.RoundTrip) // TCP's handshake.
		cloud, err := s.Cloud.Dial(ctx, net.Dialer{Control: s.path.narrowSocket}, server)
		if err != nil {
			return
		}
		defer cloud.Close()
		var directions sync.WaitGroup
		directions.Go(func() { up.carry(cloud, edge) })
		directions.Go(func() { down.carry(edge, cloud) })
		directions.Wait()
	})
	return l.Addr().String(), nil
}

// narrowSocket keeps the relay's receive buffer from growing into a second
// queue of megabytes, which no network has. A small buffer needs segments of
// Ethernet's size, not loopback's.
func (p Path) narrowSocket(_, _ string, socket syscall.RawConn) error {
	var err error
	controlErr := socket.Control(func(fd uintptr) {
		err = errors.Join(
			unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, p.bytesIn(10*time.Millisecond)),
			unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, segmentSize))
	})
	return errors.Join(controlErr, err)
}

// bottleneck is one direction of a path: a first-in first-out queue, a wire of
// fixed rate, then a delay. Where a router would drop, it stops reading.
type bottleneck struct {
	path    Path
	buffers sync.Pool

	mu   sync.Mutex
	idle time.Time // when the wire will have sent all that is queued
}

type parcel struct {
	buffer  *[]byte
	size    int
	arrival time.Time
}

func newBottleneck(path Path) *bottleneck {
	size := max(segmentSize, path.bytesIn(2*time.Millisecond))
	return &bottleneck{path: path, buffers: sync.Pool{New: func() any { return new(make([]byte, size)) }}}
}

// enqueue returns the time at which size bytes, queued now, will have been sent.
func (b *bottleneck) enqueue(size int) time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	if now := time.Now(); b.idle.Before(now) {
		b.idle = now
	}
	b.idle = b.idle.Add(time.Duration(float64(size) / b.path.BytesPerSecond() * float64(time.Second)))
	return b.idle
}

// carry copies until from ends or to fails, and then closes to.
func (b *bottleneck) carry(to, from net.Conn) {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	// The window holds back a sender whose receiver does not read. It is twice
	// what the path holds, so it limits nothing else.
	window := semaphore.NewWeighted(int64(2 * b.path.bytesIn(b.path.queue()+b.path.RoundTrip/2)))
	parcels := make(chan parcel, 4096)
	go func() {
		defer close(parcels)
		for {
			buffer := b.buffers.Get().(*[]byte)
			size, err := from.Read(*buffer)
			if err != nil || window.Acquire(ctx, int64(size)) != nil {
				return
			}
			sent := b.enqueue(size)
			select {
			case parcels <- parcel{buffer, size, sent.Add(b.path.RoundTrip / 2)}:
			case <-ctx.Done():
				return
			}
			time.Sleep(time.Until(sent) - b.path.queue())
		}
	}()

	defer to.Close()
	for p := range parcels {
		time.Sleep(time.Until(p.arrival))
		if _, err := to.Write((*p.buffer)[:p.size]); err != nil {
			return
		}
		window.Release(int64(p.size))
		b.buffers.Put(p.buffer)
	}
}
