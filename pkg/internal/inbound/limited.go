package inbound

import (
	"net"

	"culvert.dev/culvert/pkg/internal/socket"
)

// Limited returns a listener that resets the connections past a limit. This machine's
// own are counted apart, so that others cannot keep out a kubelet or an apiserver.
func Limited(l net.Listener, total, perSource int) net.Listener {
	return &limited{Listener: l, own: NewGate(total, 0), others: NewGate(total, perSource)}
}

type limited struct {
	net.Listener
	own, others *Gate
}

func (l *limited) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		source, gate := Source(conn).Addr(), l.others
		if source == Local(conn).Addr() {
			gate = l.own
		}
		if leave, err := gate.Enter(source); err == nil {
			return &counted{conn, leave}, nil
		}
		socket.Reset(conn)
	}
}

type counted struct {
	net.Conn
	leave func()
}

func (c *counted) Close() error {
	c.leave()
	return c.Conn.Close()
}
