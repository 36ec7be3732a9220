package daemon

import (
	"context"
	"slices"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"
)

// ForeignFlags adds another program's flags to a command, hidden from its help.
// An empty value counts as not given, as that program's chart passes some so.
type ForeignFlags struct {
	flags *pflag.FlagSet
	idle  [][2]string // the flags given that have no effect, and why
}

// NewForeignFlags returns a set that adds to flags.
func NewForeignFlags(flags *pflag.FlagSet) *ForeignFlags { return &ForeignFlags{flags: flags} }

// Func adds a flag whose value set takes, or refuses.
func (f *ForeignFlags) Func(name string, set func(value string) error) *pflag.Flag {
	f.flags.Func(name, "", func(value string) error {
		if value == "" {
			return nil
		}
		return set(value)
	})
	flag := f.flags.Lookup(name)
	flag.Hidden = true
	return flag
}

// Alias adds another name for one of the command's own flags.
func (f *ForeignFlags) Alias(name, own string) {
	target := f.flags.Lookup(own)
	f.Func(name, target.Value.Set).NoOptDefVal = target.NoOptDefVal
}

// Idle adds a flag that has no effect here, for the reason given.
func (f *ForeignFlags) Idle(name, why string) {
	f.Func(name, func(string) error {
		if entry := [2]string{name, why}; !slices.Contains(f.idle, entry) {
			f.idle = append(f.idle, entry)
		}
		return nil
	})
}

// Explain logs each flag that was given and has no effect.
func (f *ForeignFlags) Explain(ctx context.Context) {
	for _, entry := range f.idle {
		klog.FromContext(ctx).Info("Ignoring a flag", "flag", "--"+entry[0], "cause", entry[1])
	}
}
