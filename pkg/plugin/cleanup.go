package plugin

import (
	"github.com/spf13/cobra"

	"culvert.dev/culvert/pkg/plugin/internal/cleanup"
)

func (p *plugin) cleanupCommand() *cobra.Command {
	job := &cleanup.Job{Out: p.Out, Err: p.ErrOut}
	command := &cobra.Command{
		Use:   "cleanup",
		Short: `Remove what "helm uninstall" leaves behind`,
		Long: `Remove what Culvert's programs wrote: Node conditions, certificate requests, Events, join tokens, and
the server's ConfigMaps, Lease and CA. It keeps a CA that member clusters trust. First it warns of any
apiserver that still points at Culvert. It removes nothing while Culvert is installed, and is safe
to repeat.`,
		Example: `  # Before uninstalling: see the warnings, and what would go
  kubectl culvert cleanup --dry-run

  # Uninstall
  helm uninstall culvert -n culvert-system
  kubectl culvert cleanup`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			if job.Client, err = p.client(); err != nil {
				return err
			}
			job.Namespace = p.namespace()
			return job.Run(command.Context())
		},
	}
	command.Flags().BoolVar(&job.DryRun, "dry-run", false, "Only warn, and say what would be removed")
	command.Flags().BoolVar(&job.KeepCA, "keep-ca", false, "Keep the CA, so that agents' stored certificates serve a later installation")
	command.Flags().BoolVar(&job.RemoveCA, "remove-ca", false, "Remove the CA even if member clusters trust it, so that each must join again")
	command.MarkFlagsMutuallyExclusive("keep-ca", "remove-ca")
	return command
}
