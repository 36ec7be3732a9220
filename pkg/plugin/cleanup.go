package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"culvert.dev/culvert/pkg/plugin/internal/apiclient"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

const (
	removeAtOnce = 8
	// stopTimeout is twice what a server that nothing replaces may take to stop.
	stopTimeout = 30 * time.Second
)

func (p *plugin) cleanupCommand() *cobra.Command {
	job := &cleanupJob{IOStreams: p.IOStreams}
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
			if job.client, err = p.client(); err != nil {
				return err
			}
			job.namespace = p.namespace()
			return job.run(command.Context())
		},
	}
	command.Flags().BoolVar(&job.dryRun, "dry-run", false, "Only warn, and say what would be removed")
	command.Flags().BoolVar(&job.keepCA, "keep-ca", false, "Keep the CA, so that agents' stored certificates serve a later installation")
	command.Flags().BoolVar(&job.removeCA, "remove-ca", false, "Remove the CA even if member clusters trust it, so that each must join again")
	command.MarkFlagsMutuallyExclusive("keep-ca", "remove-ca")
	return command
}

// cleanupJob removes what "helm uninstall" cannot: all that Culvert's programs wrote
// to the cluster. It is safe to repeat.
type cleanupJob struct {
	genericiooptions.IOStreams
	client *apiclient.Client
	// namespace may be empty: the job then finds where Culvert was.
	namespace string
	dryRun    bool
	// With neither of these, the CA stays only if a member trusts it.
	keepCA, removeCA bool
}

// run warns, and then removes. While Culvert is installed it allows only a dry run.
func (j *cleanupJob) run(ctx context.Context) error {
	all, err := j.client.ListNodes(ctx, "")
	if err != nil {
		return err
	}
	// Conditions and CSRs belong to whichever namespace has Culvert, whatever -n says.
	culvert, err := install.Find(ctx, j.client, "")
	if err != nil && !errors.Is(err, install.ErrNotInstalled) {
		return err
	}
	if err := j.warnOfAPIServers(ctx, all); err != nil {
		return err
	}
	if culvert != nil && !j.dryRun {
		return fmt.Errorf(`namespace %s still has Culvert, whose server would make it all again; run "helm uninstall" first, or use --dry-run`, culvert.Namespace)
	}
	namespaces, err := j.namespaces(ctx)
	if err != nil {
		return err
	}
	if !j.dryRun {
		for _, namespace := range namespaces {
			if err := j.awaitServers(ctx, namespace); err != nil {
				return err
			}
		}
	}
	// What cannot be found or removed does not hold up the rest.
	leftovers, err := j.find(ctx, namespaces)
	problems := []error{err}
	for _, each := range leftovers {
		// By the Lease, the next run finds the namespace of what is left.
		if !slices.Equal(each.names, []string{leaseName}) || errors.Join(problems...) == nil {
			problems = append(problems, j.remove(ctx, each))
		}
	}
	if err == nil && len(leftovers) == 0 {
		fmt.Fprintln(j.Out, "Nothing to remove")
	}
	return errors.Join(problems...)
}

// awaitServers lets servers that are still stopping finish, since they could write again.
func (j *cleanupJob) awaitServers(ctx context.Context, namespace string) error {
	progress := terminal.StartProgress(j.ErrOut)
	progress.Begin("Waiting for the servers to stop", 0)
	var pods []*corev1.Pod
	err := wait.PollUntilContextTimeout(ctx, 500*time.Millisecond, stopTimeout, true, func(context.Context) (stopped bool, err error) {
		pods, err = install.ServerPods(ctx, j.client, namespace)
		return len(pods) == 0, err
	})
	progress.Stop()
	if !wait.Interrupted(err) || ctx.Err() != nil {
		return err
	}
	for _, pod := range slices.CompactFunc(pods, func(a, b *corev1.Pod) bool { return a.Spec.NodeName == b.Spec.NodeName }) {
		terminal.Warn(j.ErrOut, `the server on %s has not stopped; if it never does, run "culvert-server cleanup" on that host, to remove its rules and routes`, pod.Spec.NodeName)
	}
	return nil
}

func (j *cleanupJob) remove(ctx context.Context, l leftover) error {
	if j.dryRun {
		_, err := fmt.Fprintln(j.Out, "Would remove", l.what)
		return err
	}
	progress := terminal.StartProgress(j.ErrOut)
	progress.Begin("Removing "+l.what, len(l.names))
	stop := sync.OnceFunc(progress.Stop)
	defer stop()
	removing, ctx := errgroup.WithContext(ctx)
	removing.SetLimit(removeAtOnce)
	for _, name := range l.names {
		removing.Go(func() error {
			defer progress.Advance()
			return l.remove(ctx, name)
		})
	}
	if err := removing.Wait(); err != nil {
		return fmt.Errorf("removing %s: %w", l.what, err)
	}
	stop()
	_, err := fmt.Fprintln(j.Out, "Removed", l.what)
	return err
}
