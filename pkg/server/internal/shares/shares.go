// Package shares keeps one caller from using up a link's streams. Each source
// may hold a third of them and all together three quarters, so the rest is always
// there for the apiserver, whose host is not counted.
//
// The replica that holds a link counts the streams of all replicas' callers.
package shares

import (
	"fmt"
	"maps"
	"net/netip"

	"culvert.dev/culvert/pkg/internal/inbound"
	"culvert.dev/culvert/pkg/internal/members"
	"culvert.dev/culvert/pkg/link"
)

// sourceKey, in the metadata of a forwarded stream, gives the source that it counts for.
const sourceKey = "source"

// Shares counts streams by link and source.
type Shares struct {
	perSource, together int
	open                inbound.Counts[key]
}

// key has no source where it stands for all of them.
type key struct {
	link   string
	source netip.Addr
}

// New returns the shares of links that take so many streams.
func New(streamsPerLink int) *Shares {
	return &Shares{perSource: max(streamsPerLink/3, 1), together: max(streamsPerLink*3/4, 1)}
}

// OfMember names a member's links, which are counted as one.
func OfMember(member string) string { return members.LinkName(member, "") }

// Take counts a stream to a node or member until leave is called. Its error is a *link.Error.
func (s *Shares) Take(name string, source netip.Addr) (leave func(), err error) {
	leave, full := s.open.Take(inbound.Quota[key]{Key: key{name, source}, Most: s.perSource}, inbound.Quota[key]{Key: key{link: name}, Most: s.together})
	switch {
	case leave != nil:
		return leave, nil
	case full == 0:
		return nil, &link.Error{Code: link.CodeLimit, Message: fmt.Sprintf("%s has its share of %d", source, s.perSource)}
	}
	return nil, &link.Error{Code: link.CodeLimit, Message: fmt.Sprintf("%d are open, and the rest are kept for the apiserver", s.together)}
}

// Forwarded marks a target for the replica that holds its link, to be counted there too.
func Forwarded(target link.Target, source netip.Addr) link.Target {
	meta := link.Meta{sourceKey: source.String()}
	maps.Copy(meta, target.Meta)
	target.Meta = meta
	return target
}

// TakeForwarded is Take for a marked target, which it returns without the mark.
func (s *Shares) TakeForwarded(marked link.Target) (target link.Target, leave func(), err error) {
	source, err := netip.ParseAddr(marked.Meta[sourceKey])
	if err != nil {
		return marked, func() {}, nil //nolint:nilerr // An unmarked stream is the apiserver's.
	}
	target, name := marked, marked.Node
	target.Meta = maps.Clone(marked.Meta)
	delete(target.Meta, sourceKey)
	if member, ok := members.OfLink(name); ok {
		name = OfMember(member)
	}
	leave, err = s.Take(name, source)
	return target, leave, err
}
