package docs_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"culvert.dev/culvert/pkg/agent"
	"culvert.dev/culvert/pkg/plugin"
	"culvert.dev/culvert/pkg/server"
)

func writeFlags(t *testing.T, p *page) {
	for _, variable := range []string{"NODE_NAME", "POD_NAME"} { // They would show as defaults.
		t.Setenv(variable, "")
	}
	p.paragraph("# Flags")
	p.paragraph("The chart sets the server's and the agent's flags from its [values](values.md), and adds `server.extraArgs` and\n" +
		"`agent.extraArgs`. Both programs also take klog's flags, and [yurt-tunnel's](../migrating.md). The plugin also takes\n" +
		"kubectl's, such as `--context` and `--namespace`.")

	none, kubectls := pflag.NewFlagSet("none", pflag.ContinueOnError), pflag.NewFlagSet("kubectl", pflag.ContinueOnError)
	genericclioptions.NewConfigFlags(true).AddFlags(kubectls)
	writeCommand(p, "##", server.NewCommand(), none)
	writeCommand(p, "##", agent.NewCommand(), none)
	writeCommand(p, "##", plugin.NewCommand(genericiooptions.NewTestIOStreamsDiscard()), kubectls)
}

func writeCommand(p *page, heading string, command *cobra.Command, omitted *pflag.FlagSet) {
	p.paragraph(heading + " " + strings.TrimSuffix(command.UseLine(), " [flags]"))
	if command.Short != "" {
		p.paragraph(command.Short + ".")
	}
	var rows [][]string
	command.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden && omitted.Lookup(flag.Name) == nil {
			rows = append(rows, flagRow(flag))
		}
	})
	if rows != nil {
		p.table([]string{"Flag", "Default", "Meaning"}, rows)
	}
	for _, child := range command.Commands() {
		if child.IsAvailableCommand() {
			writeCommand(p, "###", child, omitted)
		}
	}
}

func flagRow(flag *pflag.Flag) []string {
	kind, meaning := pflag.UnquoteUsage(flag)
	name, standard := strings.TrimSpace("--"+flag.Name+" "+kind), flag.DefValue
	if flag.Shorthand != "" {
		name = "-" + flag.Shorthand + ", " + name
	}
	if slices.Contains([]string{"[]", "false"}, standard) {
		standard = ""
	}
	return []string{code(name), code(standard), meaning}
}
