package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"culvert.dev/culvert/hack/oci"
)

// addIPTables adds both backends, the extensions that they load at run time,
// and every library that any of these needs.
func addIPTables(tree oci.Tree) error {
	var programs []string
	for _, backend := range []string{"nft", "legacy"} {
		multi := "xtables-" + backend + "-multi"
		program, err := exec.LookPath(multi)
		if err != nil {
			return fmt.Errorf("%w; install the package iptables", err)
		}
		if err := tree.Copy("/usr/sbin/"+multi, program, 0o755); err != nil {
			return err
		}
		programs = append(programs, program)
		for _, tool := range []string{"iptables", "ip6tables"} {
			for _, suffix := range []string{"", "-save", "-restore"} {
				tree.Symlink("/usr/sbin/"+tool+"-"+backend+suffix, multi)
			}
		}
	}
	extensions, err := findExtensions()
	if err != nil {
		return err
	}
	listing, err := output("ldd", slices.Concat(programs, extensions)...)
	if err != nil {
		return err
	}
	libraries, err := parseLibraries(listing)
	if err != nil {
		return err
	}
	for _, file := range slices.Concat(extensions, libraries) {
		if err := tree.Copy(file, file, 0o755); err != nil {
			return err
		}
	}
	return addPackageLicences(tree, slices.Concat(programs, libraries))
}

func findExtensions() ([]string, error) {
	for _, folder := range []string{"/usr/lib/*/xtables", "/usr/lib64/xtables", "/usr/lib/xtables"} {
		if found, err := filepath.Glob(folder + "/lib*.so"); err != nil || len(found) > 0 {
			return found, err
		}
	}
	return nil, errors.New("found no xtables folder with the extensions of iptables")
}

// parseLibraries returns each file that ldd's output names as loaded, the loader included.
func parseLibraries(listing string) ([]string, error) {
	if missing := regexp.MustCompile(`\S+ => not found`).FindString(listing); missing != "" {
		return nil, fmt.Errorf("iptables lacks a library: %s", missing)
	}
	var files []string
	for _, match := range regexp.MustCompile(`(?m)\s(/\S+) \(0x[0-9a-f]+\)$`).FindAllStringSubmatch(listing, -1) {
		files = append(files, match[1])
	}
	slices.Sort(files)
	return slices.Compact(files), nil
}

// addRootCertificates lets the agent verify a web proxy or an ingress that ends TLS.
func addRootCertificates(tree oci.Tree) error {
	const bundle = "/etc/ssl/certs/ca-certificates.crt"
	// The host's own bundle may hold private CAs, which have no place in an image.
	public, err := filepath.Glob("/usr/share/ca-certificates/mozilla/*.crt")
	if err != nil {
		return err
	}
	if len(public) == 0 {
		fmt.Fprintln(os.Stderr, "images: found no package of Mozilla's root certificates; the agent gets this host's", bundle)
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
	return addPackageLicences(tree, public[:1])
}

func output(program string, args ...string) (string, error) {
	var complaints strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(complaints.String()))
	}
	return string(out), err
}
