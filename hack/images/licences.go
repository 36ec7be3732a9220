package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"culvert.dev/culvert/hack/oci"
)

// addModuleLicences adds the licence and notice files of each Go module in a program, Culvert's own included.
func addModuleLicences(tree oci.Tree, program string) error {
	listing, err := output("go", "list", "-buildvcs=false", "-deps", "-f", "{{with .Module}}{{.Path}} {{.Dir}}{{end}}", program)
	if err != nil {
		return err
	}
	folders := map[string]string{}
	for line := range strings.Lines(listing) {
		if module, folder, ok := strings.Cut(strings.TrimSpace(line), " "); ok {
			folders[module] = folder
		}
	}
	legal := regexp.MustCompile(`(?i)^(licen[cs]e|notice|copying|patents)`)
	for module, folder := range folders {
		entries, err := os.ReadDir(folder)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if entry.IsDir() || !legal.MatchString(entry.Name()) {
				continue
			}
			if err := tree.Copy(filepath.Join("/usr/share/licenses", module, entry.Name()), filepath.Join(folder, entry.Name()), 0o644); err != nil {
				return err
			}
		}
	}
	return nil
}

// addPackageLicences adds the copyright file of each Debian package that owns
// one of the files, and its version where image scanners look for it.
func addPackageLicences(tree oci.Tree, files []string) error {
	if _, err := exec.LookPath("dpkg-query"); err != nil {
		fmt.Fprintln(os.Stderr, "images: this host has no dpkg, so the image lacks the licences of the host's files; do not publish it")
		return nil
	}
	packages := map[string]bool{}
	for _, file := range files {
		name, err := owner(file)
		if err != nil {
			return err
		}
		packages[name] = true
	}
	var texts []string
	for qualified := range packages {
		status, err := output("dpkg-query", "--status", qualified)
		if err != nil {
			return err
		}
		name, _, _ := strings.Cut(qualified, ":")
		tree.Write("/var/lib/dpkg/status.d/"+name, []byte(status), 0o644)
		texts = append(texts, "/usr/share/doc/"+name+"/copyright")
	}
	common, err := filepath.Glob("/usr/share/common-licenses/*") // Copyright files refer to these.
	if err != nil {
		return err
	}
	for _, text := range append(texts, common...) {
		if err := tree.Copy(text, text, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// owner returns the package of a file, which dpkg may know with or without /usr in front.
func owner(file string) (string, error) {
	resolved, err := filepath.EvalSymlinks(file)
	if err != nil {
		return "", err
	}
	for _, spelling := range []string{resolved, strings.TrimPrefix(resolved, "/usr")} {
		listing, _ := output("dpkg-query", "--search", spelling) // It fails for a spelling that it does not know.
		for line := range strings.Lines(listing) {
			if name, _, ok := strings.Cut(line, ": "); ok && !strings.Contains(name, " ") {
				return name, nil
			}
		}
	}
	return "", fmt.Errorf("no package owns %s, so its licence is unknown", file)
}
