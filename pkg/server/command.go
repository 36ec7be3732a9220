// Package server is culvert-server: it catches connections bound for edge nodes,
// by address or by name, and carries them over the links that their agents dial.
//
// Only bad configuration ends it, and before it has changed anything. Anything
// else that it lacks, it waits for, and names in the answer to /readyz.
package server

import (
	"fmt"

	"github.com/spf13/cobra"

	"culvert.dev/culvert/pkg/internal/daemon"
	"culvert.dev/culvert/pkg/server/internal/dnat"
)

const program = "culvert-server"

// NewCommand returns the server's command line. It runs until its context ends,
// and then hands its agents to the other replicas.
func NewCommand() *cobra.Command {
	o := newOptions()
	command := daemon.NewCommand(program, "Carry kubelet-bound traffic to the agents of edge nodes", o.run)
	o.addFlags(command.Flags())
	o.addYurtFlags(command.Flags())
	command.AddCommand(daemon.NewStartedCommand(), &cobra.Command{
		Use:   "cleanup",
		Short: "Remove Culvert's iptables rules and ipsets from this host",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := dnat.Cleanup(command.Context()); err != nil {
				return err
			}
			_, err := fmt.Fprintln(command.OutOrStdout(), "No rule, chain or set of Culvert's remains on this host.")
			return err
		},
	}, &cobra.Command{
		Use:   "load-bbr",
		Short: "Load the kernel's BBR module, if there is one",
		Args:  cobra.NoArgs,
		Run:   func(command *cobra.Command, _ []string) { daemon.TryBBR(command.OutOrStdout()) },
	})
	return command
}
