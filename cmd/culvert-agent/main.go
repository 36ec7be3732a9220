// Command culvert-agent links an edge node to culvert-server and dials its kubelet.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"culvert.dev/culvert/pkg/agent"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	if err := agent.NewCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "culvert-agent:", err)
		os.Exit(1)
	}
}
