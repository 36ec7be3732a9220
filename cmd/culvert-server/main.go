// Command culvert-server carries kubelet-bound traffic to the agents of edge nodes.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"culvert.dev/culvert/pkg/server"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	if err := server.NewCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "culvert-server:", err)
		os.Exit(1)
	}
}
