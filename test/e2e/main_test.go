//go:build e2e

package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"testing"

	"culvert.dev/culvert/test/lab"
)

// cluster is the lab that all tests share. It is nil without root.
var cluster *lab.Lab

func TestMain(m *testing.M) {
	flag.Parse()
	if os.Geteuid() != 0 || flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	}
	code, err := runInLab(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

// runInLab uses the lab of "make lab-up" if there is one, and leaves that running.
func runInLab(m *testing.M) (code int, err error) {
	ctx := context.Background()
	cluster, err = lab.Attach(ctx, lab.DefaultName)
	if errors.Is(err, lab.ErrNotUp) {
		cluster, err = lab.Up(ctx, lab.Options{Progress: os.Stdout})
	}
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, cluster.Close()) }()

	fmt.Println("==> Installing Culvert")
	if err := cluster.InstallCulvert(ctx); err != nil {
		return 0, fmt.Errorf("%w\n%s", err, diagnostics())
	}
	return m.Run(), nil
}
