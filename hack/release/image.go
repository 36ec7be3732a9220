package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"culvert.dev/culvert/hack/oci"
)

// saveImages packs the programs of "make build", with this host's iptables, so that it needs no download.
func (r *release) saveImages(ctx context.Context) error {
	folder := filepath.Join(r.dist, "images")
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	var images errgroup.Group
	for _, program := range []string{server, agent} {
		images.Go(func() error {
			tree, err := imageTree(ctx, platform{os: "linux", arch: runtime.GOARCH}, filepath.Join(r.bin, program), host)
			if err != nil {
				return fmt.Errorf("%s: %w", program, err)
			}
			file, reference := filepath.Join(folder, program+".tar"), fmt.Sprintf("%s/%s:%s", placeholderRegistry, program, r.version)
			if err := tree.Save(file, reference, r.imageConfig(program)); err != nil {
				return err
			}
			fmt.Printf("%s: %s\n", file, reference)
			return nil
		})
	}
	return images.Wait()
}

func entrypoint(program string) string { return "/usr/local/bin/" + program }

// imageTree returns the files of a built program's image. A server's iptables come from packages.
func imageTree(ctx context.Context, p platform, built string, packages system) (oci.Tree, error) {
	tree, program := oci.Tree{}, filepath.Base(built)
	if err := tree.Copy(entrypoint(program), built, 0o755); err != nil {
		return nil, err
	}
	tree.Mkdir("/tmp", 0o1777)
	tree.Mkdir("/run", 0o755)
	tree.Mkdir("/var/lib/culvert", 0o755)
	licences, err := moduleLicences(ctx, p, program)
	if err != nil {
		return nil, err
	}
	for name, source := range licences {
		if err := tree.Copy(path.Join("/usr/share/licenses", name), source, 0o644); err != nil {
			return nil, err
		}
	}
	if program == server {
		return tree, addIPTables(ctx, tree, packages)
	}
	return tree, addRootCertificates(ctx, tree)
}

func (r *release) imageConfig(program string) v1.Config {
	user := "65532:65532"
	if program == server {
		user = "0:0"
	}
	return v1.Config{
		Entrypoint: []string{entrypoint(program)},
		User:       user,
		Env:        []string{"PATH=/usr/local/bin:/usr/sbin"},
		Labels: map[string]string{
			"org.opencontainers.image.title":    program,
			"org.opencontainers.image.version":  r.version,
			"org.opencontainers.image.licenses": "Apache-2.0",
		},
	}
}

// addIPTables adds both backends, the extensions that they load at run time,
// and every library that any of these needs.
func addIPTables(ctx context.Context, tree oci.Tree, from system) error {
	var programs []string
	for _, backend := range []string{"nft", "legacy"} {
		multi := "xtables-" + backend + "-multi"
		program, found := from.first("/usr/sbin/"+multi, "/sbin/"+multi, "/usr/bin/"+multi)
		if !found {
			return fmt.Errorf("found no %s; install the package iptables", multi)
		}
		if err := tree.Copy("/usr/sbin/"+multi, from.locate(program), 0o755); err != nil {
			return err
		}
		programs = append(programs, program)
		for _, tool := range []string{"iptables", "ip6tables"} {
			for _, suffix := range []string{"", "-save", "-restore"} {
				tree.Symlink("/usr/sbin/"+tool+"-"+backend+suffix, multi)
			}
		}
	}
	extensions := from.glob("/usr/lib/*/xtables/lib*.so", "/usr/lib64/xtables/lib*.so", "/usr/lib/xtables/lib*.so")
	if len(extensions) == 0 {
		return errors.New("found no xtables folder with the extensions of iptables")
	}
	libraries, err := from.libraries(slices.Concat(programs, extensions))
	if err != nil {
		return err
	}
	for _, file := range slices.Concat(extensions, libraries) {
		if err := tree.Copy(file, from.locate(file), 0o755); err != nil {
			return err
		}
	}
	return addPackageLicences(ctx, tree, from, slices.Concat(programs, libraries))
}

// addRootCertificates lets the agent verify a web proxy or an ingress that ends TLS.
func addRootCertificates(ctx context.Context, tree oci.Tree) error {
	const bundle = "/etc/ssl/certs/ca-certificates.crt"
	// The host's own bundle may hold private CAs, which have no place in an image.
	public := host.glob("/usr/share/ca-certificates/mozilla/*.crt")
	if len(public) == 0 {
		fmt.Fprintln(os.Stderr, "release: found no package of Mozilla's root certificates; the agent gets this host's", bundle)
		return tree.Copy(bundle, bundle, 0o644)
	}
	var all []byte
	for _, file := range public {
		certificate, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		all = append(append(all, certificate...), '\n')
	}
	tree.Write(bundle, all, 0o644)
	return addPackageLicences(ctx, tree, host, public[:1])
}
