package link

import (
	"errors"
	"io"
	"net"
)

// Join copies between a and b, in both directions, until both have ended, and
// closes them. It returns the bytes copied each way and the first error.
//
// An end of file becomes CloseWrite on the other side, or Close if that has no
// such method. A failure aborts both sides, with Reset for a Stream and a TCP
// reset for a socket, so that neither takes it for a clean end. Join returns at
// once when a Stream is reset or loses its session, even if the other side blocks.
//
// If a net.Conn has a SyscallConn method, Join may write to that socket directly.
func Join(a, b io.ReadWriteCloser) (aToB, bToA int64, err error) {
	forth, back := newCopier(b), newCopier(a)
	go func() { forth.result <- forth.run(a, back) }()
	go func() { back.result <- back.run(b, forth) }()
	if err = awaitCopies(forth, back); err != nil {
		var why *Error
		if !errors.As(err, &why) {
			why = &Error{CodeAborted, err.Error()}
		}
		abort(a, why)
		abort(b, why)
	} else {
		// Each has had its end of file or wants no more, so closing loses nothing.
		_, _ = a.Close(), b.Close()
	}
	return forth.copied.Load(), back.copied.Load(), err
}

func awaitCopies(a, b *copier) error {
	aResult, bResult, aUnwanted, bUnwanted := a.result, b.result, a.unwanted, b.unwanted
	for aResult != nil || bResult != nil {
		var err error
		select {
		case err = <-aResult:
			aResult = nil
		case err = <-bResult:
			bResult = nil
		case <-aUnwanted:
			aResult, aUnwanted = nil, nil
		case <-bUnwanted:
			bResult, bUnwanted = nil, nil
		case <-a.failed:
			err = a.stream.err
		case <-b.failed:
			err = b.stream.err
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func abort(side io.Closer, why *Error) {
	switch side := side.(type) {
	case interface{ Reset(*Error) }:
		side.Reset(why)
	case net.Conn:
		resetConn(side)
	default:
		_ = side.Close()
	}
}
