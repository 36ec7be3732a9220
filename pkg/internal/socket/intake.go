package socket

import "syscall"

// Intake is the size of a receive buffer, as the kernel counts it. A window
// that TCP has offered cannot be taken back, so a connection starts with a
// small one, and Widen adds to it when there is memory to spare.
type Intake int

const (
	// Local is enough to start with when the peer is on the same machine.
	Local Intake = 4 << 10
	// Remote holds the first packets that come through a network card.
	Remote Intake = 16 << 10
)

// Control is for a net.Dialer or a net.ListenConfig. Their connections start
// with this intake, and must be given to Adopt.
func (i Intake) Control(_, _ string, raw syscall.RawConn) error {
	Socket{raw: raw}.offerIntake(i)
	return nil
}
