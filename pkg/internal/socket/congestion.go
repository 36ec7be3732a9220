package socket

import "net"

// BBR is the congestion control that a link asks for. The usual one, cubic, takes each
// lost packet for congestion, and so leaves most of a radio line idle.
const BBR = "bbr"

// UseBBR has conn send with BBR, if the kernel has it. Call it once connected: before
// that, a route's own choice would replace it.
func UseBBR(conn net.Conn) { Of(conn).setCongestion(BBR) }
