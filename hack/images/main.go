// Command images packs the built server and agent into container images. It
// runs at the repository's root, and takes iptables and the public root
// certificates from the build host's packages.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/hack/oci"
)

func main() {
	var b build
	flag.StringVar(&b.version, "version", "", "the images' tag")
	flag.StringVar(&b.registry, "registry", "culvert.dev", "what comes before the images' names")
	flag.StringVar(&b.binaries, "bin", "bin", "the folder that holds the programs")
	flag.StringVar(&b.out, "out", "dist/images", "the folder to write to")
	flag.Parse()
	if err := b.run(); err != nil {
		fmt.Fprintln(os.Stderr, "images:", err)
		os.Exit(1)
	}
}

type build struct{ version, registry, binaries, out string }

func (b build) run() error {
	if b.version == "" {
		return errors.New("--version is required")
	}
	if err := os.MkdirAll(b.out, 0o755); err != nil {
		return err
	}
	var images errgroup.Group
	images.Go(func() error { return b.image("culvert-server", "0:0", addIPTables) })
	images.Go(func() error { return b.image("culvert-agent", "65532:65532", addRootCertificates) })
	return images.Wait()
}

func (b build) image(program, user string, addExtras func(oci.Tree) error) error {
	tree := oci.Tree{}
	entrypoint := "/usr/local/bin/" + program
	if err := tree.Copy(entrypoint, filepath.Join(b.binaries, program), 0o755); err != nil {
		return err
	}
	tree.Mkdir("/tmp", 0o1777)
	tree.Mkdir("/run", 0o755)
	tree.Mkdir("/var/lib/culvert", 0o755)
	if err := addModuleLicences(tree, "./cmd/"+program); err != nil {
		return err
	}
	if err := addExtras(tree); err != nil {
		return fmt.Errorf("%s: %w", program, err)
	}
	file, reference := filepath.Join(b.out, program+".tar"), fmt.Sprintf("%s/%s:%s", b.registry, program, b.version)
	if err := tree.Save(file, reference, v1.Config{
		Entrypoint: []string{entrypoint},
		User:       user,
		Env:        []string{"PATH=/usr/local/bin:/usr/sbin"},
		Labels: map[string]string{
			"org.opencontainers.image.title":    program,
			"org.opencontainers.image.version":  b.version,
			"org.opencontainers.image.licenses": "Apache-2.0",
		},
	}); err != nil {
		return err
	}
	fmt.Printf("%s: %s\n", file, reference)
	return nil
}
