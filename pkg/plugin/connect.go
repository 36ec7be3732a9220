package plugin

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"culvert.dev/culvert/pkg/internal/chunked"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/plugin/internal/apiclient"
	"culvert.dev/culvert/pkg/plugin/internal/install"
)

const (
	forwardTimeout = 10 * time.Second
	answerTimeout  = 30 * time.Second
)

func (p *plugin) connectCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "connect NODE PORT",
		Short: "Join standard input and output to a node's port",
		Long: `Join standard input and output to a node's port, until the node closes it.
The port must be in the chart's ports.connect, or listed for other callers.
It needs the rights to port-forward to the server's pods, and to create
tokens of ServiceAccount culvert-connect.`,
		Example: `  # Log in to a node behind NAT, with 22 in ports.connect
  ssh -o ProxyCommand='kubectl culvert connect %h %p' admin@edge-1

  # Send a request by hand
  printf 'GET /metrics HTTP/1.0\r\n\r\n' | kubectl culvert connect edge-1 9100`,
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: p.completeNodes(1),
		RunE: func(command *cobra.Command, args []string) error {
			node, err := nodeName(args[0])
			if err != nil {
				return err
			}
			port, err := strconv.ParseUint(args[1], 10, 16)
			if err != nil || port == 0 {
				return fmt.Errorf("%q is not a port from 1 to 65535", args[1])
			}
			client, culvert, err := p.find(command.Context())
			if err != nil {
				return err
			}
			return connect(command.Context(), client, culvert, node, uint16(port), p.In, p.Out)
		},
	}
}

// connect copies in to the port and the port to out, until the port's data ends.
// The end of in is passed on as a half-close. node must be a valid Node name.
//
// It goes by port-forward to the door on a server's loopback, and shows it a token
// that only those who may connect can have made.
func connect(ctx context.Context, client *apiclient.Client, culvert *install.Installation, node string, port uint16, in io.Reader, out io.Writer) error {
	token, err := client.Token(ctx, culvert.Namespace, install.ConnectAccount)
	if apiclient.Denied(err) {
		return fmt.Errorf("connect needs the right to create serviceaccounts/token for %s; see docs/plugin.md: %w", install.ConnectAccount, err)
	} else if err != nil && !apierrors.IsNotFound(err) { // Without the account, the server says whether it wants one.
		return err
	}
	forward, door, err := forwardToServer(ctx, client, culvert)
	if err != nil {
		return err
	}
	defer forward.Close()
	defer context.AfterFunc(ctx, forward.Close)()

	timer := time.AfterFunc(answerTimeout, forward.Close)
	conn, err := forward.Open(door)
	var stream *chunked.Stream
	if err == nil {
		stream, err = requestPort(conn, node, port, token)
	}
	if !timer.Stop() {
		return fmt.Errorf("the server gave no answer in %s; run \"kubectl culvert check %s\"", answerTimeout, node)
	}
	if err == nil {
		err = copyBothWays(stream, in, out, forward.Close)
	}
	return cmp.Or(ctx.Err(), err)
}

// forwardToServer tries each ready replica, since any serves every node. It also returns that one's loopback port.
func forwardToServer(ctx context.Context, client *apiclient.Client, culvert *install.Installation) (*apiclient.Forward, uint16, error) {
	pods, err := install.ServerPods(ctx, client, culvert.Namespace)
	if err != nil {
		return nil, 0, err
	}
	err = errors.New("no Culvert server is ready")
	for _, pod := range slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !install.Ready(pod) }) {
		limited, cancel := context.WithTimeout(ctx, forwardTimeout)
		forward, failure := client.Forward(limited, pod)
		cancel()
		switch {
		case failure == nil:
			return forward, install.ContainerFlags(&pod.Spec, "server").Port("loopback-port", statusapi.DefaultLoopbackPort), nil
		case apiclient.Denied(failure):
			return nil, 0, fmt.Errorf("connect needs the right to port-forward to Culvert's server: %w", failure)
		}
		err = fmt.Errorf("cannot port-forward to the server on %s: %w", pod.Spec.NodeName, failure)
	}
	return nil, 0, fmt.Errorf(`%w; run "kubectl culvert check"`, err)
}

func requestPort(conn io.ReadWriter, node string, port uint16, token string) (*chunked.Stream, error) {
	// If the write fails, the read says why.
	_, _ = fmt.Fprintf(conn, "CONNECT %[1]s:%[2]d HTTP/1.1\r\nHost: %[1]s:%[2]d\r\nProxy-Authorization: Bearer %s\r\n\r\n", node, port, token)
	from := bufio.NewReader(conn)
	response, err := http.ReadResponse(from, &http.Request{Method: http.MethodConnect})
	if err != nil {
		return nil, fmt.Errorf("the server's loopback port gave no answer: %w", err)
	}
	if response.StatusCode != http.StatusOK {
		_, refusal, _ := strings.Cut(response.Status, " ")
		return nil, errors.New(refusal)
	}
	return chunked.New(from, conn), nil
}

// copyBothWays may leave a goroutine behind, as nothing can end a read of standard input.
func copyBothWays(stream *chunked.Stream, in io.Reader, out io.Writer, abort func()) error {
	unreadable := make(chan error, 1)
	go func() {
		source := &watchedReader{Reader: in}
		if _, err := io.Copy(stream, source); err == nil {
			_ = stream.CloseWrite() // The other direction finds out what went wrong.
		} else if source.err != nil {
			unreadable <- fmt.Errorf("reading standard input: %w", err)
			abort()
		}
	}()
	_, err := io.Copy(out, stream)
	switch {
	case len(unreadable) > 0:
		return <-unreadable
	case errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("the connection was cut before the port had closed it")
	}
	return err
}

// watchedReader tells a copy's failure to read from its failure to write.
type watchedReader struct {
	io.Reader
	err error
}

func (r *watchedReader) Read(buffer []byte) (n int, err error) {
	if n, err = r.Reader.Read(buffer); !errors.Is(err, io.EOF) {
		r.err = err
	}
	return n, err
}
