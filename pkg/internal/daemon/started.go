package daemon

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
)

// DefaultDrainTimeout is how long a replaced process serves what it could not hand over.
const DefaultDrainTimeout = 2 * time.Minute

// StartedVariable names a file that only this pod sees. Two pods on a host's network share
// the health port, so a probe of that says nothing of the newer one.
const StartedVariable = "CULVERT_STARTED_FILE"

// NewStartedCommand returns the command of a pod's startup probe. It ignores arguments, so
// that a chart can add --version, at which an image without this command succeeds too.
func NewStartedCommand() *cobra.Command {
	return &cobra.Command{
		Use:                "started",
		Short:              "Succeed once the process in this pod serves, or has shown that it can take over",
		DisableFlagParsing: true,
		RunE: func(*cobra.Command, []string) error {
			if _, err := os.Stat(os.Getenv(StartedVariable)); err != nil {
				return errors.New("it has not shown yet that it can take over; its log says why")
			}
			return nil
		},
	}
}

// Starting makes the startup probe fail, until started is called.
func Starting(ctx context.Context) (started func()) {
	path := os.Getenv(StartedVariable)
	if path == "" {
		return func() {}
	}
	_ = os.Remove(path) // An earlier container of this pod may have left it.
	return sync.OnceFunc(func() {
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			klog.FromContext(ctx).Error(err, "The startup probe will fail; set $"+StartedVariable+" to a file that this process may write")
		}
	})
}
