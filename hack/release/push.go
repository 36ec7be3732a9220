package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const uploadTimeout = 30 * time.Minute

// push publishes both images, and then the charts that name them.
func (r *release) push(ctx context.Context) error {
	if r.registry == "" {
		return errors.New("REGISTRY: say where to publish, as in: make push REGISTRY=registry.example.com/edge")
	}
	if !slices.ContainsFunc(r.platforms, func(p platform) bool { return slices.Contains(p.programs, server) }) {
		return fmt.Errorf("PLATFORMS: the server runs on none of %v; add linux/amd64 or linux/arm64", r.platforms)
	}
	if err := r.checkAccess(); err != nil { // before the builds, which take minutes
		return err
	}
	for _, p := range r.platforms {
		if p.programs = slices.DeleteFunc(slices.Clone(p.programs), func(program string) bool { return program == plugin }); len(p.programs) == 0 {
			continue
		}
		if err := r.compile(ctx, p); err != nil {
			return err
		}
	}
	return r.publish(ctx)
}

func (r *release) publish(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, uploadTimeout)
	defer cancel()
	for _, program := range []string{server, agent} {
		if err := r.pushImage(ctx, program); err != nil {
			return fmt.Errorf("%s: %w", program, err)
		}
	}
	return r.pushCharts(ctx)
}

func (r *release) tag(program string) (name.Tag, error) {
	var options []name.Option
	if r.plainHTTP {
		options = append(options, name.Insecure)
	}
	return name.NewTag(r.registry+"/"+program+":"+r.version, options...)
}

func (r *release) checkAccess() error {
	tag, err := r.tag(server)
	if err != nil {
		return err
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.ResponseHeaderTimeout = time.Minute
	if err := remote.CheckPushPermission(tag, authn.DefaultKeychain, transport); err != nil {
		return fmt.Errorf("cannot push to %s: %w\nCheck REGISTRY, and log in as CONTRIBUTING.md says. For a registry without TLS, add PLAIN_HTTP=true", r.registry, err)
	}
	return nil
}

func (r *release) pushImage(ctx context.Context, program string) error {
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, p := range r.platforms {
		if !slices.Contains(p.programs, program) {
			continue
		}
		target := v1.Platform{OS: p.os, Architecture: p.arch, Variant: p.variant}
		image, err := r.image(ctx, p, target, program)
		if err != nil {
			return fmt.Errorf("%s: %w", p, err)
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &target}})
	}
	tag, err := r.tag(program)
	if err != nil {
		return err
	}
	if err := remote.WriteIndex(tag, index, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return err
	}
	digest, err := index.Digest()
	fmt.Printf("Pushed %s@%s\n", tag, digest)
	return err
}

func (r *release) image(ctx context.Context, p platform, target v1.Platform, program string) (image v1.Image, err error) {
	var packages system
	if program == server { // Even on this host's architecture, so that all get the same, current versions.
		if packages, err = r.fetchSystem(ctx, p); err != nil {
			return nil, err
		}
	}
	tree, err := imageTree(ctx, p, filepath.Join(r.folder(p), program), packages)
	if err != nil {
		return nil, err
	}
	return tree.Image(target, r.imageConfig(program))
}

func (r *release) pushCharts(ctx context.Context) error {
	folder, err := os.MkdirTemp("", "culvert-push")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	charts, err := r.packageCharts(ctx, folder)
	if err != nil {
		return err
	}
	target := "oci://" + r.registry + "/charts"
	for _, chart := range charts {
		if _, err := output(exec.CommandContext(ctx, "helm", "push", chart, target, fmt.Sprint("--plain-http=", r.plainHTTP))); err != nil {
			return fmt.Errorf("the images are pushed, but not %s: %w", filepath.Base(chart), err)
		}
		fmt.Printf("Pushed %s to %s\n", filepath.Base(chart), target)
	}
	return nil
}
