//go:build e2e && long

package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"culvert.dev/culvert/test/lab"
)

// Raw streams of which the test holds both ends, so that it knows what each has sent.

// A checkedPort is a port on an agent's host, and the way there from a server's.
type checkedPort struct {
	from     *lab.Host
	address  netip.AddrPort
	accepted chan *net.TCPConn
}

// A caller's first byte says what it wants.
const wantsEcho, wantsHold = 'e', 'h'

func serveChecked(t *testing.T, on, from *lab.Host, address netip.AddrPort) *checkedPort {
	p := &checkedPort{from, address, make(chan *net.TCPConn)}
	serve(t, on, fmt.Sprint(":", address.Port()), func(conn net.Conn) {
		wish := []byte{0}
		if conn.Read(wish); wish[0] == wantsHold {
			p.accepted <- conn.(*net.TCPConn)
			<-t.Context().Done()
		}
		conn.Write(wish)
	})
	return p
}

func (p *checkedPort) dial(wish byte) (*net.TCPConn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	conn, err := p.from.DialContext(ctx, "tcp", p.address.String())
	if err != nil {
		return nil, err
	}
	conn.Write([]byte{wish}) // The first read fails too.
	return conn.(*net.TCPConn), nil
}

// ask returns nil if a new connection is answered.
func (p *checkedPort) ask() error {
	conn, err := p.dial(wantsEcho)
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.SetDeadline(time.Now().Add(time.Second))
	answer, err := io.ReadAll(conn)
	if err == nil && string(answer) != string(wantsEcho) {
		return fmt.Errorf("the answer is %q", answer)
	}
	return err
}

// A flow is one direction of a stream.
type flow struct {
	sent, received    atomic.Int64
	writeErr, readErr error
}

// checkedStreams send both ways until they finish.
type checkedStreams struct {
	ends    []*net.TCPConn
	flows   [][2]*flow
	closing atomic.Bool
	running sync.WaitGroup
}

// open returns once bytes flow. Where a reader is slower than its writer, every buffer between them fills.
func (p *checkedPort) open(t *testing.T) *checkedStreams {
	s := &checkedStreams{}
	const fast, slow = time.Millisecond, 10 * time.Millisecond
	for _, pause := range []struct{ write, read time.Duration }{{slow, 0}, {slow, 0}, {fast, 0}, {fast, slow}} {
		near, err := p.dial(wantsHold)
		check(t, err)
		select {
		case far := <-p.accepted:
			t.Cleanup(func() { abort(near); abort(far) })
			s.ends = append(s.ends, near, far)
			s.flows = append(s.flows, [2]*flow{s.start(near, far, pause.write, pause.read), s.start(far, near, pause.write, pause.read)})
		case <-time.After(time.Minute):
			t.Fatal("a stream did not reach the node")
		}
	}
	check(t, promptly(t, func() error {
		for _, both := range s.flows {
			if min(both[0].received.Load(), both[1].received.Load()) < 100_000 {
				return errors.New("little has arrived")
			}
		}
		return nil
	}))
	return s
}

func (s *checkedStreams) start(from, to *net.TCPConn, writePause, readPause time.Duration) *flow {
	const piece = 16 << 10
	f, seed := &flow{}, [32]byte{byte(len(s.flows)), byte(rand.Int()), byte(rand.Int())}
	s.running.Go(func() {
		for content, data := rand.NewChaCha8(seed), make([]byte, piece); f.writeErr == nil && !s.closing.Load(); time.Sleep(writePause) {
			content.Read(data)
			_, f.writeErr = from.Write(data)
			f.sent.Add(piece)
		}
		if f.writeErr == nil {
			f.writeErr = from.CloseWrite()
		}
	})
	s.running.Go(func() {
		content, got, want := rand.NewChaCha8(seed), make([]byte, piece), make([]byte, piece)
		for f.readErr == nil {
			var n int
			n, f.readErr = to.Read(got)
			if content.Read(want[:n]); !bytes.Equal(got[:n], want[:n]) {
				f.readErr = fmt.Errorf("wrong bytes after the first %d", f.received.Load())
			}
			if f.received.Add(int64(n)); !s.closing.Load() {
				time.Sleep(readPause)
			}
		}
	})
	return f
}

// finish closes each sending side, and fails the test unless each stream was whole or is reset.
func (s *checkedStreams) finish(t *testing.T) (whole, reset int) {
	t.Helper()
	s.closing.Store(true)
	for _, end := range s.ends {
		end.SetDeadline(time.Now().Add(resumeWindow / 2))
	}
	s.running.Wait()
	for i, both := range s.flows {
		isWhole := true
		for way, f := range both {
			switch ended := errors.Is(f.readErr, io.EOF); {
			case ended && f.writeErr == nil && f.received.Load() == f.sent.Load():
			// The kernel reports a reset once, to the socket's reader or to its writer. The reader then sees an end of file.
			case errors.Is(f.readErr, syscall.ECONNRESET), ended && errors.Is(both[1-way].writeErr, syscall.ECONNRESET):
				isWhole = false
			default:
				isWhole = false
				t.Errorf("stream %d, way %d: %d of %d bytes arrived, and then: %v (the writer there: %v)", i, way, f.received.Load(), f.sent.Load(), f.readErr, both[1-way].writeErr)
			}
		}
		if isWhole {
			whole++
		} else {
			reset++
		}
	}
	return whole, reset
}
