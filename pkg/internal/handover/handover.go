// Package handover lets a new process take over from an old one on the same host.
//
// One process is active: it listens on an abstract Unix socket that is named after its role
// and node. Another proves that it works, and then stands by: it connects there, each shows
// the other its certificate, and it gets the listeners. When the active one is told to stop,
// it sends its state. So Kubernetes, or systemd, decides which of the two stays.
//
//	standby                    active
//	        ◀── offer ──       format and listeners
//	        ─── ready ──▶
//	        ◀── begin ──       after SIGTERM
//	        ─── ready ──▶      so nothing is given to one that hangs
//	        ◀── state ──       listeners again, then whatever the program writes
//	        ─── ready ──▶      it serves
//
// The old process never uses what it has sent, and the new one uses nothing until it has
// read all. So if either dies, a stream is whole or reset.
package handover

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"culvert.dev/culvert/pkg/internal/handover/channel"
	"culvert.dev/culvert/pkg/internal/pki"
)

const (
	// format changes when the state does in a way that an added field cannot express.
	format = 1

	handshakeTimeout = 5 * time.Second
	retryPause       = 250 * time.Millisecond
)

// offer is followed by the listeners, if the formats agree and no other process stands by.
type offer struct {
	Format int  `json:"format"`
	Busy   bool `json:"busy,omitempty"`
}

// signal is each of the messages "ready" and "begin".
type signal struct{}

// Process is this process's part in hand-overs, and holds its listeners.
type Process struct {
	name   string
	format int
	// offered is closed once the inherited listeners are known, and active once it is this process's turn.
	offered, active       chan struct{}
	nowOffered, nowActive func()

	mu        sync.Mutex
	listeners map[string]*listener
	left      bool     // it has begun to hand over
	standby   *standby // the process that stands by for this one
}

// New returns a process that is not active yet.
func New(role pki.Role, namespace, node string) *Process {
	// A node's name may be longer than a socket's.
	sum := sha256.Sum256([]byte(namespace + "/" + node))
	p := &Process{
		name: fmt.Sprintf("@culvert-%s-%x", role, sum[:8]), format: format,
		offered: make(chan struct{}), active: make(chan struct{}), listeners: map[string]*listener{},
	}
	p.nowOffered = sync.OnceFunc(func() { close(p.offered) })
	p.nowActive = sync.OnceFunc(func() {
		p.ownFiles(true)
		p.nowOffered()
		close(p.active)
	})
	return p
}

// Claim makes this process the active one, and reports true, unless another is.
func (p *Process) Claim() bool {
	_, err := p.claim()
	if err == nil {
		p.nowActive()
	}
	return err == nil
}

func (p *Process) claim() (net.Listener, error) {
	return open(p, "handover", func() (net.Listener, error) { return net.Listen("unix", p.name) }, net.FileListener)
}

// authenticate uses TLS only for its handshake, since sockets cannot travel inside it. Neither
// side reads ahead: the standby says the last word of TLS, and the active process the next.
func authenticate(ctx context.Context, conn *net.UnixConn, secured *tls.Conn) (*channel.Channel, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return channel.New(conn), nil
}

// callerName is the name of a standby's own socket, which it repeats in its handshake. So a
// process that merely passed the handshake on, to get what follows, would be found out.
func callerName(address net.Addr) string {
	if unix, ok := address.(*net.UnixAddr); ok && unix != nil {
		return strings.TrimPrefix(unix.Name, "@")
	}
	return ""
}

func say(to *channel.Channel) error {
	channel.Write(to, signal{})
	return to.Flush()
}

func pause(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(retryPause):
	}
}
