package main

import (
	"context"
	"debug/elf"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// A system is the root folder of a Linux distribution's files, of any
// architecture. Its methods speak of files by their paths inside it.
type system string

const host system = "/"

// fetchSystem unpacks Debian's iptables for a platform, with all that it depends on.
func (r *release) fetchSystem(ctx context.Context, p platform) (system, error) {
	fmt.Printf("==> Fetching Debian's iptables for %s\n", p.arch)
	root, err := output(exec.CommandContext(ctx, "hack/unpack-debian.sh", filepath.Join(r.folder(p), "debian"), p.arch, "iptables"))
	return system(strings.TrimSpace(root)), err
}

// locate returns the path by which this process reads a file. Newer packages
// keep below /usr what programs still ask for in /lib.
func (s system) locate(file string) string {
	located := filepath.Join(string(s), file)
	if _, err := os.Stat(located); err != nil {
		return filepath.Join(string(s), "usr", file)
	}
	return located
}

// inside undoes locate.
func (s system) inside(located string) string {
	return path.Join("/", strings.TrimPrefix(located, string(s)))
}

func (s system) first(files ...string) (file string, found bool) {
	for _, file := range files {
		if _, err := os.Stat(s.locate(file)); err == nil {
			return file, true
		}
	}
	return "", false
}

// glob returns what the patterns match, in their order.
func (s system) glob(patterns ...string) (files []string) {
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(string(s)), pattern[1:]) // It fails only on a malformed pattern.
		for _, match := range matches {
			files = append(files, "/"+match)
		}
	}
	return files
}

// libraries returns the loader and each shared library that the files need.
// ldd would have to run them, which it cannot for another architecture.
func (s system) libraries(files []string) ([]string, error) {
	folders := s.glob("/lib/*-linux-*", "/usr/lib/*-linux-*", "/lib64", "/usr/lib64", "/lib", "/usr/lib")
	var found []string
	for queue := slices.Clone(files); len(queue) > 0; queue = queue[1:] {
		user, err := readLinkage(s.locate(queue[0]))
		if err != nil {
			return nil, err
		}
		for _, needed := range user.needs {
			if slices.ContainsFunc(found, func(file string) bool { return path.Base(file) == path.Base(needed) }) {
				continue
			}
			if !path.IsAbs(needed) {
				i := slices.IndexFunc(folders, func(folder string) bool {
					library, err := readLinkage(filepath.Join(string(s), folder, needed))
					return err == nil && library.machine == user.machine
				})
				if i < 0 {
					return nil, fmt.Errorf("%s needs the library %s, which is in none of %v", queue[0], needed, folders)
				}
				needed = path.Join(folders[i], needed)
			}
			found, queue = append(found, needed), append(queue, needed)
		}
	}
	return found, nil
}

type linkage struct {
	machine elf.Machine
	needs   []string // the loader's path, then libraries' names
}

func readLinkage(located string) (l linkage, err error) {
	file, err := elf.Open(located)
	if err != nil {
		return l, fmt.Errorf("reading %s: %w", located, err)
	}
	defer file.Close()
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP {
			loader, err := io.ReadAll(segment.Open())
			if err != nil {
				return l, err
			}
			l.needs = append(l.needs, strings.TrimRight(string(loader), "\x00"))
		}
	}
	libraries, err := file.ImportedLibraries()
	return linkage{file.Machine, append(l.needs, libraries...)}, err
}

func (s system) dpkgQuery(ctx context.Context, args ...string) (string, error) {
	return output(exec.CommandContext(ctx, "dpkg-query", append([]string{"--admindir=" + s.locate("/var/lib/dpkg")}, args...)...))
}

// owner returns the package of a file, which dpkg may know with or without /usr in front.
func (s system) owner(ctx context.Context, file string) (string, error) {
	resolved, err := filepath.EvalSymlinks(s.locate(file))
	if err != nil {
		return "", err
	}
	resolved = s.inside(resolved)
	for _, spelling := range []string{resolved, strings.TrimPrefix(resolved, "/usr")} {
		listing, _ := s.dpkgQuery(ctx, "--search", spelling) // It fails for a spelling that it does not know.
		for line := range strings.Lines(listing) {
			if name, _, ok := strings.Cut(line, ": "); ok && !strings.Contains(name, " ") {
				return name, nil
			}
		}
	}
	return "", fmt.Errorf("no package owns %s, so its licence is unknown", file)
}
