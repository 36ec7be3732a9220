package testbed

import (
	"cmp"
	"time"
)

// Path describes the network between a site's two hosts. Without a rate it is a
// bare veth pair.
type Path struct {
	BitsPerSecond int64
	RoundTrip     time.Duration
	// Queue is the size of the bottleneck's buffer. The default is one round
	// trip's worth, which is the usual rule for a router.
	Queue time.Duration

	// Packets makes TCP run from end to end. Without it, rate and delay come from
	// a relay that ends TCP, and nothing is lost.
	Packets     bool
	LossPercent float64 // in each direction, beside what a full queue drops

	// Congestion is the hosts' default TCP congestion control. If it is Locked, a
	// socket between them cannot choose another.
	Congestion string
	Locked     bool
}

// BytesPerSecond is the path's rate in each direction.
func (p Path) BytesPerSecond() float64 { return float64(p.BitsPerSecond) / 8 }

func (p Path) bytesIn(d time.Duration) int { return int(p.BytesPerSecond() * d.Seconds()) }

func (p Path) queue() time.Duration { return cmp.Or(p.Queue, p.RoundTrip) }
