package socket

import (
	"net"
	"time"
)

// BBR is the congestion control that a link asks for. The usual one, cubic, takes each
// lost packet for congestion, and so leaves most of a radio line idle.
const BBR = "bbr"

// UseBBR has conn send with BBR, if the kernel has it. Call it once connected: before
// that, a route's own choice would replace it.
func UseBBR(conn net.Conn) { Of(conn).SetCongestion(BBR) }

// TCPInfo is what TCP has measured of its own sending.
type TCPInfo struct {
	Retransmits, Delivered uint32 // packets; Delivered includes those that wait behind a lost one
	PacketSize             int
	RTT, MinRTT            time.Duration // smoothed, and the least
}
