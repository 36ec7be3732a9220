// Package plugin is kubectl-culvert.
package plugin

import (
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	_ "k8s.io/client-go/tools/portforward"
	_ "k8s.io/client-go/transport/spdy"

	"culvert.dev/culvert/pkg/internal/version"
)

// NewCommand returns the plugin's command line. It prints no errors: its caller does.
func NewCommand(streams genericiooptions.IOStreams) *cobra.Command {
	root := &cobra.Command{Use: "kubectl-culvert", SilenceUsage: true, SilenceErrors: true}
	root.SetOut(streams.Out)
	genericclioptions.NewConfigFlags(true).AddFlags(root.PersistentFlags())
	root.AddCommand(&cobra.Command{Use: "version", Short: "Print the plugin's version", Run: func(*cobra.Command, []string) {
		fmt.Fprintln(streams.Out, "Plugin:", version.String())
	}})
	return root
}
