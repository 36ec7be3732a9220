package chunked

import (
	"bytes"
	"errors"
	"io"
	"testing"
)

func TestOnlyTheMarkEndsTheData(t *testing.T) {
	var wire bytes.Buffer
	sender := New(nil, &wire)
	for _, part := range []string{"one", "", "0\r\n"} {
		io.WriteString(sender, part)
	}
	sender.CloseWrite()
	whole := wire.Bytes()
	if got, err := io.ReadAll(New(bytes.NewReader(whole), nil)); err != nil || string(got) != "one0\r\n" {
		t.Errorf("got %q, %v", got, err)
	}
	for cut := range whole {
		if _, err := io.ReadAll(New(bytes.NewReader(whole[:cut]), nil)); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("cut after %q: got %v", whole[:cut], err)
		}
	}
}
