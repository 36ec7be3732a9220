// Package daemon is what the server and the agent have in common as programs:
// the command line's frame, and the health and metrics endpoint.
package daemon

import (
	"context"
	"errors"
	"flag"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/version"
)

// NewCommand returns a command with --version and klog's flags. It prints no
// errors: its caller does. It sets no templates, since text/template makes the
// linker keep every method, which costs an agent megabytes of memory.
func NewCommand(name, summary string, run func(context.Context) error) *cobra.Command {
	command := &cobra.Command{
		Use:               name,
		Short:             summary,
		Version:           version.String(),
		Args:              cobra.NoArgs,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(command *cobra.Command, _ []string) error {
			defer klog.Flush()
			return run(command.Context())
		},
	}

	logging := flag.NewFlagSet("klog", flag.ContinueOnError)
	klog.InitFlags(logging)
	flags := command.PersistentFlags()
	flags.AddGoFlagSet(logging)
	logging.VisitAll(func(f *flag.Flag) { flags.Lookup(f.Name).Hidden = f.Name != "v" })
	return command
}

// Size is a flag that holds a number of bytes, written as in "16Mi".
type Size int

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	quantity, err := resource.ParseQuantity(text)
	if err != nil || quantity.Value() < 1<<20 || quantity.Value() >= 1<<31 {
		return errors.New("want a size of at least 1Mi and under 2Gi, such as 16Mi")
	}
	*s = Size(quantity.Value())
	return nil
}

func (s *Size) String() string { return resource.NewQuantity(int64(*s), resource.BinarySI).String() }

// Type implements pflag.Value.
func (*Size) Type() string { return "size" }
