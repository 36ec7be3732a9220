package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

const krewHead = `apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: culvert
spec:
  version: v%s
  shortDescription: Check and use the Culvert edge tunnel
  description: |
    Says why kubectl exec or logs fails on a node behind NAT, shows the link of
    each node, and connects to ports of edge nodes. It needs Culvert in the cluster.
  platforms:
`

const krewPlatform = `    - selector:
        matchLabels: {os: %s, arch: %s}
      uri: %q
      sha256: %q
      bin: %s
`

// writeKrewManifest describes the plugin's archives in the folder, if there are any.
func (r *release) writeKrewManifest(folder string) error {
	// Without a real address, krew can still install from the manifest with --archive.
	downloads := cmp.Or(r.downloadURL, "https://example.com/culvert/v"+r.version)
	var platforms []byte
	for _, p := range r.platforms {
		if !slices.Contains(p.programs, plugin) {
			continue
		}
		archive := r.archiveName(p, plugin)
		sum, err := checksum(filepath.Join(folder, archive))
		if err != nil {
			return err
		}
		platforms = fmt.Appendf(platforms, krewPlatform, p.os, p.arch, downloads+"/"+archive, sum, p.executable(plugin))
	}
	if platforms == nil {
		return nil
	}
	return os.WriteFile(filepath.Join(folder, "culvert-krew.yaml"), append(fmt.Appendf(nil, krewHead, r.version), platforms...), 0o644)
}
