package door

import (
	"context"
	"net"
	"slices"

	"culvert.dev/culvert/pkg/internal/socket"
	"culvert.dev/culvert/pkg/server/internal/proxy"
)

// Opening counts the callers that are not being copied yet, and so cannot move to a new process.
func (d *Doors) Opening() int { return int(d.opening.Load()) }

// Retire ends each connection for plain HTTP after its present request, so that the next goes to the new process.
func (d *Doors) Retire() {
	d.init()
	d.retire()
}

// Resume admits a caller that came from the old process, and has carry serve it until it ends, or ctx does.
func (d *Doors) Resume(ctx context.Context, request proxy.Request, conn net.Conn, carry func(proxy.Request)) {
	door := Kind(request.Door)
	if !slices.Contains([]Kind{ByAddress, ByName, PlainHTTP, Connect, Members, HTTPProxy, Pods}, door) {
		return // It is a later release's.
	}
	defer context.AfterFunc(ctx, func() { socket.Reset(conn) })()
	source := request.Source.Addr()
	standing := d.Callers.Standing(request.Door, source)
	if leave, err := d.Callers.Enter(source, standing); err == nil {
		defer leave()
	}
	request.Policy = door.policy()
	request.Standing = min(request.Standing, max(standing, request.Policy.LeastStanding))
	carry(request)
}
