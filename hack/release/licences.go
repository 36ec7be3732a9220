package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"culvert.dev/culvert/hack/oci"
)

// moduleLicences returns the licence and notice files of each Go module in a
// program, Culvert's own included, by names of the form MODULE/FILE.
func moduleLicences(ctx context.Context, p platform, program string) (map[string]string, error) {
	listing, err := output(p.goCommand(ctx, "list", "-deps", "-f", "{{with .Module}}{{.Path}} {{.Dir}}{{end}}", mainPackage(program)))
	if err != nil {
		return nil, err
	}
	folders, licences := map[string]string{}, map[string]string{}
	for line := range strings.Lines(listing) {
		if module, folder, ok := strings.Cut(strings.TrimSpace(line), " "); ok {
			folders[module] = folder
		}
	}
	legal := regexp.MustCompile(`(?i)^(licen[cs]e|notice|copying|patents)`)
	for module, folder := range folders {
		entries, err := os.ReadDir(folder)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if !entry.IsDir() && legal.MatchString(entry.Name()) {
				licences[path.Join(module, entry.Name())] = filepath.Join(folder, entry.Name())
			}
		}
	}
	return licences, nil
}

// addPackageLicences adds the copyright file of each Debian package that owns
// one of the files, and its version where image scanners look for it.
func addPackageLicences(ctx context.Context, tree oci.Tree, from system, files []string) error {
	if _, err := exec.LookPath("dpkg-query"); err != nil {
		fmt.Fprintln(os.Stderr, "release: this host has no dpkg, so the image lacks the licences of the host's files; do not publish it")
		return nil
	}
	packages := map[string]bool{}
	for _, file := range files {
		name, err := from.owner(ctx, file)
		if err != nil {
			return err
		}
		packages[name] = true
	}
	for qualified := range packages {
		status, err := from.dpkgQuery(ctx, "--status", qualified)
		if err != nil {
			return err
		}
		name, _, _ := strings.Cut(qualified, ":")
		tree.Write("/var/lib/dpkg/status.d/"+name, []byte(status), 0o644)
		copyright := "/usr/share/doc/" + name + "/copyright"
		if err := tree.Copy(copyright, from.locate(copyright), 0o644); err != nil {
			return err
		}
	}
	for _, text := range host.glob("/usr/share/common-licenses/*") { // Copyright files refer to these.
		if err := tree.Copy(text, text, 0o644); err != nil {
			return err
		}
	}
	return nil
}
