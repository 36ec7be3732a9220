package ports

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/klog/v2"
)

const (
	// Polling a few small files is cheap, and unlike inotify it needs no care
	// for swapped links, late mounts or the host's limit on watches.
	pollInterval = time.Second

	// versionLink is the symbolic link that the kubelet swaps to publish a new
	// version of a mounted ConfigMap, before it deletes the old one.
	versionLink  = "..data"
	readAttempts = 5
)

// load reads a mounted ConfigMap: a directory with one file for each key. An
// empty name or a missing directory gives the kubelet's port alone.
func load(dir string, kubeletPort uint16) (Set, error) {
	if dir == "" {
		return Parse(nil, kubeletPort)
	}
	data, err := readOneVersion(dir)
	if err != nil {
		return Set{}, fmt.Errorf("reading the ports in %s: %w", dir, err)
	}
	set, err := Parse(data, kubeletPort)
	if err != nil {
		return Set{}, fmt.Errorf("ports in %s: %w", dir, err)
	}
	return set, nil
}

// Watch calls changed with the ports in dir, at once and then after each change,
// until ctx ends. A bad list is logged once and leaves the last good one in
// force; if there has been none, that is the kubelet's port alone.
func Watch(ctx context.Context, dir string, kubeletPort uint16, changed func(Set)) {
	log := klog.FromContext(ctx)
	current := Set{all: []uint16{kubeletPort}}
	var problem string
	reload := func() (differs bool) {
		next, err := load(dir, kubeletPort)
		if err != nil {
			if err.Error() != problem {
				log.Error(err, "Keeping the last good list of ports", "ports", current.all)
			}
			problem = err.Error()
			return false
		}
		problem = ""
		if len(next.ignored) > 0 && !slices.Equal(next.ignored, current.ignored) {
			log.Info("Some entries in the list of ports have no effect", "entries", next.ignored)
		}
		differs, current = !next.Equal(current), next
		return differs
	}

	reload()
	changed(current)
	if dir == "" {
		<-ctx.Done()
		return
	}
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-poll.C:
			if reload() {
				changed(current)
			}
		}
	}
}

// readOneVersion never mixes keys of two versions, and never takes a version
// that the kubelet is deleting for one with fewer keys.
func readOneVersion(dir string) (map[string]string, error) {
	link := filepath.Join(dir, versionLink)
	for range readAttempts {
		version, err := os.Readlink(link)
		if err != nil {
			return readKeys(dir) // A plain directory.
		}
		data, err := readKeys(link)
		if after, _ := os.Readlink(link); after == version {
			return data, err
		}
	}
	return nil, errors.New("the files keep changing")
}

func readKeys(dir string) (map[string]string, error) {
	data := map[string]string{}
	for _, key := range []string{httpKey, httpsKey, localhostKey, pairsKey, connectKey} {
		value, err := os.ReadFile(filepath.Join(dir, key))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		data[key] = string(value)
	}
	return data, nil
}
