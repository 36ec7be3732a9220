// Package chunked frames both directions of a stream in HTTP's chunked encoding.
//
// A container runtime's port-forward drops a connection soon after either side
// stops sending, and makes a cut look like an end of file. With the end marked
// in the data, half-close works and a cut is an error.
package chunked

import (
	"bufio"
	"errors"
	"io"
	"net/http/httputil"
)

// Stream allows one reader and one writer at a time.
type Stream struct {
	// Reader returns io.ErrUnexpectedEOF if the bytes end without the mark.
	io.Reader
	buffer *bufio.Writer
	chunks io.WriteCloser
}

// New returns a stream over the two directions of a connection.
func New(from io.Reader, to io.Writer) *Stream {
	// Holds one of io.Copy's writes with its framing, so that they leave together.
	buffer := bufio.NewWriterSize(to, 33<<10)
	return &Stream{httputil.NewChunkedReader(from), buffer, httputil.NewChunkedWriter(buffer)}
}

func (s *Stream) Write(p []byte) (int, error) {
	n, err := s.chunks.Write(p)
	if err != nil {
		return n, err
	}
	return n, s.buffer.Flush()
}

// CloseWrite marks the end of this side's data.
func (s *Stream) CloseWrite() error { return errors.Join(s.chunks.Close(), s.buffer.Flush()) }
