//go:build !linux

package socket

import "errors"

// On other systems no Socket exists. socket_linux.go describes these methods.
const supported = false

func LoadBBR() error { return errors.ErrUnsupported }

func (Socket) ReceiveBuffer() ReceiveBuffer        { return 0 }
func (Socket) startReceiveBuffer(ReceiveBuffer)    {}
func (Socket) SetCongestion(string)                {}
func (Socket) LimitRate(int)                       {}
func (Socket) Congestion() string                  { return "" }
func (Socket) lockReceiveBuffer()                  {}
func (Socket) GrowReceiveBuffer(ReceiveBuffer)     {}
func (Socket) AdvertiseWindow() (bool, error)      { return true, nil }
func (Socket) setSendLimit()                       {}
func (Socket) Backlog(int) int                     { return 0 }
func (Socket) LimitUnsent(int)                     {}
func (Socket) unacknowledged() int                 { return 0 }
func (Socket) Delivered() bool                     { return false }
func (Socket) TCPInfo() TCPInfo                    { return TCPInfo{} }
func (Socket) Flush(int)                           {}
func (Socket) HungUp() bool                        { return false }
func (Socket) TakeError() error                    { return nil }
func (Socket) WriteNow([]byte) (int, error)        { return 0, errors.ErrUnsupported }
func (Socket) Read(BufferSource, int) (int, error) { return 0, errors.ErrUnsupported }
