// Command lab starts, enters and removes the test cluster, and runs the demo in it.
package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"syscall"

	"culvert.dev/culvert/test/lab"
)

const usage = `Usage: lab COMMAND

  up                    start the cluster and leave it running
  shell [COMMAND...]    run a shell, or COMMAND, with kubectl and helm set up
  on NODE [COMMAND...]  run a shell, or COMMAND, on a node
  load                  load the images that "make images" built
  down                  remove the cluster
  demo                  show Culvert at work in a cluster of its own
`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, os.Args[1:])
	interrupted := ctx.Err() != nil
	stop()
	switch {
	case interrupted:
		fmt.Fprintln(os.Stderr, "lab: interrupted")
		os.Exit(130)
	case err != nil:
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) == 0 {
		return fmt.Errorf("no command\n\n%s", usage)
	}
	switch command, rest := args[0], args[1:]; {
	case command == "up" && len(rest) == 0:
		_, err := lab.Up(ctx, lab.Options{Keep: true, Progress: os.Stdout})
		return err
	case command == "down" && len(rest) == 0:
		return lab.Down(lab.DefaultName)
	case command == "demo" && len(rest) == 0:
		return demo(ctx)
	case command == "load" && len(rest) == 0:
		l, err := lab.Attach(ctx, lab.DefaultName)
		if err == nil {
			_, err = l.LoadCulvertImages(ctx)
		}
		return err
	case command == "shell":
		return enter(ctx, "", rest)
	case command == "on" && len(rest) > 0:
		return enter(ctx, rest[0], rest[1:])
	}
	return fmt.Errorf("cannot make sense of %q\n\n%s", args, usage)
}

// enter replaces this process, so that the terminal, signals and exit code are the command's own.
func enter(ctx context.Context, node string, command []string) error {
	l, err := lab.Attach(ctx, lab.DefaultName)
	if err != nil {
		return err
	}
	if len(command) == 0 {
		command = []string{"bash", "--norc"}
	}
	var cmd *exec.Cmd
	prompt := node
	if node == "" {
		cmd, prompt = l.Command(ctx, command[0], command[1:]...), "lab"
	} else if n := l.Node(node); slices.ContainsFunc(l.Nodes(), func(other *lab.Node) bool { return other.Name == node }) {
		cmd = n.Command(ctx, command[0], command[1:]...)
	} else {
		return fmt.Errorf("the lab has no node %q", node)
	}
	cmd.Env = append(cmd.Env, "PS1=("+prompt+`) \w\$ `)
	return syscall.Exec(cmd.Path, cmd.Args, cmd.Environ())
}
