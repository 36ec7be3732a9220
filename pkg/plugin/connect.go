package plugin

import (
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"culvert.dev/culvert/pkg/plugin/internal/connect"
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
			return connect.Run(command.Context(), client, culvert, node, uint16(port), p.In, p.Out)
		},
	}
}
