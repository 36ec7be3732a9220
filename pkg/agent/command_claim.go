package agent

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"culvert.dev/culvert/pkg/internal/daemon"
)

// imageUser is the user and group that the agent's image runs as.
const imageUser = 65532

// newClaimCommand serves the chart's init container. The chart may run an older
// image, so whatever else needs root is done here too, with no new flag.
func newClaimCommand() *cobra.Command {
	var stateDir string
	command := &cobra.Command{
		Use:   "claim-state",
		Short: "Give the state directory to the user that the agent's image runs as, and try to load BBR",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			daemon.TryBBR(command.OutOrStdout())
			return claim(stateDir)
		},
	}
	command.Flags().StringVar(&stateDir, "state-dir", defaultStateDir, "the directory")
	return command
}

// claim is for a hostPath, which the kubelet makes for root. Anyone may write to an emptyDir.
func claim(dir string) error {
	if info, err := os.Lstat(dir); err == nil && info.IsDir() && info.Mode().Perm() == os.ModePerm {
		return nil
	}
	if err := os.Lchown(dir, imageUser, imageUser); err != nil {
		return fmt.Errorf("--state-dir: %w; this command needs root and CAP_CHOWN", err)
	}
	return nil
}
