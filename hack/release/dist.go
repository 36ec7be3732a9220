package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path"
	"path/filepath"
)

// makeDist fills dist/release with the files that a user downloads.
func (r *release) makeDist(ctx context.Context) error {
	for _, p := range r.platforms {
		if err := r.compile(ctx, p); err != nil {
			return err
		}
	}
	return r.pack(ctx)
}

func (r *release) pack(ctx context.Context) error {
	folder := filepath.Join(r.dist, "release")
	// Files of another version would end up among this one's checksums.
	if err := os.RemoveAll(folder); err != nil {
		return err
	}
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	if _, err := r.packageCharts(ctx, folder); err != nil {
		return err
	}
	for _, p := range r.platforms {
		for _, program := range p.programs {
			if err := r.archive(ctx, folder, p, program); err != nil {
				return err
			}
		}
	}
	if err := r.writeKrewManifest(folder); err != nil {
		return err
	}
	return writeChecksums(folder)
}

func (r *release) archiveName(p platform, program string) string {
	format := "tar.gz"
	if p.os == "windows" {
		format = "zip"
	}
	return fmt.Sprintf("%s_%s_%s.%s", program, r.version, p.slug(), format)
}

func (r *release) archive(ctx context.Context, folder string, p platform, program string) error {
	members := map[string]member{
		p.executable(program): {filepath.Join(r.folder(p), p.executable(program)), 0o755},
		"LICENSE":             {"LICENSE", 0o644},
	}
	if program == agent {
		members["culvert-agent.service"] = member{"config/systemd/culvert-agent.service", 0o644}
	}
	licences, err := moduleLicences(ctx, p, program)
	if err != nil {
		return err
	}
	for name, source := range licences {
		members[path.Join("third-party", name)] = member{source, 0o644}
	}
	return writeArchive(filepath.Join(folder, r.archiveName(p, program)), members)
}

// writeChecksums lists every file of the folder in the format of sha256sum.
func writeChecksums(folder string) error {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	var list []byte
	for _, entry := range entries {
		file := filepath.Join(folder, entry.Name())
		sum, err := checksum(file)
		if err != nil {
			return err
		}
		list = fmt.Appendf(list, "%s  %s\n", sum, entry.Name())
		fmt.Println(file)
	}
	return os.WriteFile(filepath.Join(folder, "SHA256SUMS"), list, 0o644)
}

func checksum(file string) (string, error) {
	content, err := os.ReadFile(file)
	return fmt.Sprintf("%x", sha256.Sum256(content)), err
}
