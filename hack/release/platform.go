package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// The programs, named as their folders in cmd/ are.
const (
	server = "culvert-server"
	agent  = "culvert-agent"
	plugin = "kubectl-culvert"
)

// A platform is a kind of machine, and the programs that are released for it.
type platform struct {
	os, arch string
	variant  string // of 32-bit ARM
	programs []string
}

func allPlatforms() []platform {
	return []platform{
		{"linux", "amd64", "", []string{server, agent, plugin}},
		{"linux", "arm64", "", []string{server, agent, plugin}},
		{"linux", "arm", "v7", []string{agent}},
		{"darwin", "amd64", "", []string{plugin}},
		{"darwin", "arm64", "", []string{plugin}},
		{"windows", "amd64", "", []string{plugin}},
	}
}

// parsePlatforms reads names separated by commas or spaces. None means all.
func parsePlatforms(list string) ([]platform, error) {
	all, wanted := allPlatforms(), strings.Fields(strings.ReplaceAll(list, ",", " "))
	for _, name := range wanted {
		if !slices.ContainsFunc(all, func(p platform) bool { return p.String() == name }) {
			return nil, fmt.Errorf("PLATFORMS: nothing is released for %q; choose among %v", name, all)
		}
	}
	return slices.DeleteFunc(all, func(p platform) bool { return len(wanted) > 0 && !slices.Contains(wanted, p.String()) }), nil
}

// String returns the name that container tools use, such as linux/arm/v7.
func (p platform) String() string { return strings.TrimSuffix(p.os+"/"+p.arch+"/"+p.variant, "/") }

// slug is the platform in a file's name, such as linux_armv7.
func (p platform) slug() string { return p.os + "_" + p.arch + p.variant }

func (p platform) executable(program string) string {
	if p.os == "windows" {
		return program + ".exe"
	}
	return program
}

func (p platform) goCommand(ctx context.Context, verb string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "go", append([]string{verb, "-trimpath", "-buildvcs=false"}, args...)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+p.os, "GOARCH="+p.arch, "GOARM="+strings.TrimPrefix(p.variant, "v"))
	return cmd
}

func mainPackage(program string) string { return "culvert.dev/culvert/cmd/" + program }

// folder holds what is built or fetched for a platform.
func (r *release) folder(p platform) string { return filepath.Join(r.bin, p.slug()) }

func (r *release) compile(ctx context.Context, p platform) error {
	fmt.Printf("==> Building %s %s for %s\n", strings.Join(p.programs, ", "), r.version, p)
	args := []string{"-ldflags", r.ldflags, "-o", r.folder(p) + "/"}
	for _, program := range p.programs {
		args = append(args, mainPackage(program))
	}
	_, err := output(p.goCommand(ctx, "build", args...))
	return err
}
