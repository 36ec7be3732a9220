package fleet

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"culvert.dev/culvert/test/testkit"
)

// KubeletPort is where each simulated node answers.
const KubeletPort = 10250

const (
	// MaxAnswer is the largest answer, about the size of a compressed scrape.
	MaxAnswer = 64 << 10
	askLimit  = 30 * time.Second
)

// serveKubelets reads sizes from each connection, and answers each with the address
// that was dialled and that many bytes. An agent dials only its own address, so
// the answer shows which one carried the request.
func serveKubelets(l net.Listener) {
	padding := make([]byte, MaxAnswer)
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			var size uint32
			for local, ok := conn.LocalAddr().(*net.TCPAddr); ok && binary.Read(conn, binary.BigEndian, &size) == nil; {
				answer := net.Buffers{local.IP.To4(), padding[:min(size, MaxAnswer)]}
				_, _ = answer.WriteTo(conn) // The caller reports a short answer.
			}
		}()
	}
}

// Ask requests size bytes of a node, through the HTTP CONNECT front at socket.
func Ask(ctx context.Context, socket string, n Node, size uint32) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return err
	}
	return askThrough(conn, netip.AddrPortFrom(n.Address, KubeletPort).String(), n, size)
}

// askThrough sends CONNECT on conn, and closes it at the end.
func askThrough(conn net.Conn, target string, n Node, size uint32) error {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(askLimit))
	if err := testkit.Connect(conn, target); err != nil {
		return fmt.Errorf("connecting to %s: %w", n.Name, err)
	}
	return AskOver(conn, n, size)
}

// Hold opens a connection to each node, as a scraper's pool has.
func Hold(ctx context.Context, socket string, nodes []Node) (Pool, error) {
	pool := Pool{nodes, make([]net.Conn, len(nodes))}
	err := Each(ctx, len(nodes), func(ctx context.Context, i int) (err error) {
		if pool.conns[i], err = new(net.Dialer).DialContext(ctx, "unix", socket); err != nil {
			return err
		}
		_ = pool.conns[i].SetDeadline(time.Now().Add(askLimit))
		if err := testkit.Connect(pool.conns[i], netip.AddrPortFrom(nodes[i].Address, KubeletPort).String()); err != nil {
			return fmt.Errorf("connecting to %s: %w", nodes[i].Name, err)
		}
		return AskOver(pool.conns[i], nodes[i], 0)
	})
	if err != nil {
		pool.Close()
	}
	return pool, err
}

// Pool is one open connection to each of some nodes.
type Pool struct {
	nodes []Node
	conns []net.Conn
}

// Ask asks over each connection, and returns the failures.
func (p Pool) Ask(ctx context.Context) []error {
	failures := make([]error, len(p.conns))
	interrupted := Each(ctx, len(p.conns), func(_ context.Context, i int) error {
		failures[i] = AskOver(p.conns[i], p.nodes[i], 0)
		return nil
	})
	return slices.DeleteFunc(slices.Concat(failures, []error{interrupted}), func(err error) bool { return err == nil })
}

// Close closes the connections.
func (p Pool) Close() {
	for _, conn := range p.conns {
		if conn != nil {
			_ = conn.Close()
		}
	}
}

// AskOver is Ask on a connection that should lead to the node.
func AskOver(conn net.Conn, n Node, size uint32) error {
	_ = conn.SetDeadline(time.Now().Add(askLimit))
	if err := binary.Write(conn, binary.BigEndian, size); err != nil {
		return fmt.Errorf("asking %s: %w", n.Name, err)
	}
	var address [4]byte
	_, err := io.ReadFull(conn, address[:])
	if err == nil {
		_, err = io.CopyN(io.Discard, conn, int64(size))
	}
	if err != nil {
		return fmt.Errorf("reading the answer of %s: %w", n.Name, err)
	}
	if got := netip.AddrFrom4(address); got != n.Address {
		return fmt.Errorf("%s answered in place of %s, which has %s", got, n.Name, n.Address)
	}
	return nil
}

// AskAll asks every node, and fails unless each answers at the first try.
func AskAll(ctx context.Context, socket string, nodes []Node, size uint32) error {
	return Each(ctx, len(nodes), func(ctx context.Context, i int) error { return Ask(ctx, socket, nodes[i], size) })
}
