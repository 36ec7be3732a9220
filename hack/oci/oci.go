// Package oci writes single-layer container images from local files, with no
// engine and no registry. The same files always give the same image.
//
// It serves Culvert's own builds and tests, and its API may change in any release.
package oci

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"runtime"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// Tree is an image's file system, by absolute path. Parent folders are implied.
type Tree map[string]entry

type entry struct {
	header  tar.Header
	content []byte
}

// Write adds a file with the given content.
func (t Tree) Write(target string, content []byte, mode int64) {
	t.add(target, entry{tar.Header{Typeflag: tar.TypeReg, Mode: mode, Size: int64(len(content))}, content})
}

// Copy adds the local file source, following symbolic links.
func (t Tree) Copy(target, source string, mode int64) error {
	content, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	t.Write(target, content, mode)
	return nil
}

// Symlink adds a symbolic link.
func (t Tree) Symlink(target, pointsTo string) {
	t.add(target, entry{header: tar.Header{Typeflag: tar.TypeSymlink, Mode: 0o777, Linkname: pointsTo}})
}

// Mkdir adds a folder.
func (t Tree) Mkdir(target string, mode int64) {
	t.add(target, entry{header: tar.Header{Typeflag: tar.TypeDir, Mode: mode}})
}

func (t Tree) add(target string, e entry) {
	e.header.Name = target[1:]
	t[target] = e
	if parent := path.Dir(target); parent != "/" {
		if _, exists := t[parent]; !exists {
			t.Mkdir(parent, 0o755)
		}
	}
}

func (t Tree) archive() ([]byte, error) {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, target := range slices.Sorted(maps.Keys(t)) {
		e := t[target]
		if err := w.WriteHeader(&e.header); err != nil {
			return nil, fmt.Errorf("adding %s: %w", target, err)
		}
		if _, err := w.Write(e.content); err != nil {
			return nil, fmt.Errorf("adding %s: %w", target, err)
		}
	}
	err := w.Close()
	return buf.Bytes(), err
}

// Image returns the tree as an image.
func (t Tree) Image(platform v1.Platform, config v1.Config) (v1.Image, error) {
	archive, err := t.archive()
	if err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(archive)), nil
	}, tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: platform.OS, Architecture: platform.Architecture, Variant: platform.Variant, Config: config, RootFS: v1.RootFS{Type: "layers"},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

// Save writes an image for this architecture to a file that "ctr images import" and "docker load" accept.
func (t Tree) Save(file, reference string, config v1.Config) error {
	tag, err := name.NewTag(reference)
	if err != nil {
		return err
	}
	image, err := t.Image(v1.Platform{OS: "linux", Architecture: runtime.GOARCH}, config)
	if err != nil {
		return fmt.Errorf("building %s: %w", reference, err)
	}
	partial := file + ".partial"
	if err := tarball.WriteToFile(partial, tag, image); err != nil {
		return err
	}
	return os.Rename(partial, file)
}
