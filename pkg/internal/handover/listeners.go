package handover

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"syscall"

	"culvert.dev/culvert/pkg/internal/handover/channel"
)

// listener is a listening socket. Closing one and binding another would reset the
// connections in its queue, so the socket itself is passed on.
type listener struct {
	file      *os.File  // if it is inherited, until it is asked for
	socket    io.Closer // from then on
	inherited bool
}

// Listen returns the inherited listener of that key, or else calls listen. The key must name
// the listener's address and purpose. Until StandBy knows what is inherited, Listen waits.
func (p *Process) Listen(ctx context.Context, key string, listen func() (net.Listener, error)) (net.Listener, error) {
	if err := await(ctx, p.offered); err != nil {
		return nil, err
	}
	return open(p, key, listen, net.FileListener)
}

// ListenPacket is Listen for UDP.
func (p *Process) ListenPacket(ctx context.Context, key string, listen func() (net.PacketConn, error)) (net.PacketConn, error) {
	if err := await(ctx, p.offered); err != nil {
		return nil, err
	}
	return open(p, key, listen, net.FilePacketConn)
}

// AwaitTurn returns once this process may serve a listener: at once, unless the active one does.
func (p *Process) AwaitTurn(ctx context.Context, l net.Listener) error {
	p.mu.Lock()
	var shared bool
	for _, each := range p.listeners {
		shared = shared || each.socket == l && each.inherited
	}
	p.mu.Unlock()
	if !shared {
		return nil
	}
	return await(ctx, p.active)
}

func await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// open returns the same socket again for as long as that is open.
func open[T io.Closer](p *Process, key string, listen func() (T, error), inherit func(*os.File) (T, error)) (socket T, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := p.listeners[key]
	switch {
	case p.left:
		return socket, errors.New("this process has handed over")
	case known != nil && known.file != nil:
		defer known.file.Close()
		delete(p.listeners, key)
		socket, err = inherit(known.file)
	case known.isOpen():
		socket, _ = known.socket.(T) // A key has one type.
		return socket, nil
	default:
		known = &listener{}
		socket, err = listen()
	}
	if err == nil {
		p.listeners[key] = &listener{socket: socket, inherited: known.inherited}
	}
	return socket, err
}

func (l *listener) isOpen() bool {
	if l == nil || l.socket == nil {
		return false
	}
	socket, _ := l.socket.(syscall.Conn) // All of package net's are.
	raw, err := socket.SyscallConn()
	return err == nil && raw.Control(func(uintptr) {}) == nil
}

// sendListeners leaves out the hand-over's own at first. A standby that held it
// would wait there for itself, should this process die.
func (p *Process) sendListeners(to *channel.Channel, all bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	keys := []string{}
	for key, l := range p.listeners {
		if socket, ok := l.socket.(syscall.Conn); ok && (all || key != "handover") && to.WriteSocket(socket) == nil {
			keys = append(keys, key)
		}
	}
	channel.Write(to, keys)
}

func (p *Process) receiveListeners(from *channel.Channel) {
	keys := channel.Read[[]string](from)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, key := range keys {
		switch file, known := from.ReadFile(), p.listeners[key]; {
		case file == nil:
		case known.isOpen():
			_ = file.Close()
		default:
			known.dropFile()
			p.listeners[key] = &listener{file: file, inherited: true}
		}
	}
}

func (l *listener) dropFile() {
	if l != nil && l.file != nil {
		_ = l.file.Close()
		l.file = nil
	}
}

// dropUnused closes the inherited listeners that nobody has asked for.
func (p *Process) dropUnused() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.listeners {
		l.dropFile()
	}
}

// Close closes the listeners, but for those given.
func (p *Process) Close(keep ...io.Closer) {
	p.dropUnused()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.listeners {
		if l.socket != nil && !slices.Contains(keep, l.socket) {
			_ = l.socket.Close()
		}
	}
}

// ownFiles says whether this process removes the files of Unix sockets as it closes them.
func (p *Process) ownFiles(own bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.listeners {
		if unix, ok := l.socket.(*net.UnixListener); ok {
			unix.SetUnlinkOnClose(own)
		}
	}
}
