//go:build e2e && long

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	corev1 "k8s.io/api/core/v1"

	"culvert.dev/culvert/test/lab"
	"culvert.dev/culvert/test/prereq"
)

// publishedVersion is not the chart's own, so only what the test publishes can have it.
const publishedVersion = "9.8.7"

// TestLongInstallGuides runs the commands of docs/getting-started.md and docs/install.md as they are written.
func TestLongInstallGuides(t *testing.T) {
	begin(t)
	prereq.Tools(t, "git", "make", "apt-get")
	restoreRelease(t)
	clone, images, downloads := freshClone(t), startRegistry(t)+"/edge", filepath.Join(t.TempDir(), "downloads")
	// The Makefile reads these. The registry has no TLS, and the nodes need one architecture.
	for name, value := range map[string]string{"REGISTRY": images, "PLAIN_HTTP": "true", "PLATFORMS": "linux/" + runtime.GOARCH} {
		t.Setenv(name, value)
	}

	if !t.Run("getting started", func(t *testing.T) { testGettingStarted(t, clone) }) ||
		!t.Run("without a registry", func(t *testing.T) { testInstallFromSource(t, clone) }) {
		return
	}
	runIn(t, clone, "make", "dist", "VERSION="+publishedVersion)
	check(t, errors.Join(os.Rename(filepath.Join(clone, "dist", "release"), downloads), os.RemoveAll(clone)))

	t.Run("upgrading from the registry", testUpgradeFromRegistry)
	t.Run("from the archives and the registry alone", func(t *testing.T) { testInstallFromArchives(t, images, downloads) })
}

// runIn runs a program on the real host, where Go's and Debian's packages can be fetched.
func runIn(t *testing.T, folder, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	// The variables of the make that runs this test must not reach another.
	cmd.Dir, cmd.Env = folder, append(os.Environ(), "MAKEFLAGS=", "GIT_CONFIG_GLOBAL=/dev/null")
	out, err := lab.Output(cmd)
	check(t, err)
	return out
}

// freshClone clones what a commit of the working tree would hold.
func freshClone(t *testing.T) string {
	root, err := lab.RepositoryRoot()
	check(t, err)
	folder := t.TempDir()
	runIn(t, folder, "sh", "-ec", `git init --quiet --bare origin.git
		git --git-dir=origin.git --work-tree="$0" add --all
		git --git-dir=origin.git --work-tree="$0" -c user.name=test -c user.email=test@example.com commit --quiet --message=test
		git clone --quiet "file://$PWD/origin.git" culvert`, root)
	return filepath.Join(folder, "culvert")
}

// startRegistry serves one registry at the same loopback address on the real host
// and on every node. Only there does containerd do without TLS.
func startRegistry(t *testing.T) (address string) {
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	serveHTTP(t, listener, handler.ServeHTTP)
	address = listener.Addr().String()
	for _, node := range cluster.Nodes() {
		listener, err := node.Listen("tcp", address)
		check(t, err)
		serveHTTP(t, listener, handler.ServeHTTP)
	}
	return address
}

// steps returns the example of docs/install.md that holds a text, with its placeholders replaced, given as pairs.
func steps(t *testing.T, holding string, placeholders ...string) string {
	t.Helper()
	return strings.NewReplacer(placeholders...).Replace(example(t, "install.md", holding))
}

// upgradeSteps is steps for docs/upgrading.md.
func upgradeSteps(t *testing.T, holding string, placeholders ...string) string {
	t.Helper()
	return strings.NewReplacer(placeholders...).Replace(example(t, "upgrading.md", holding))
}

// runScript runs a script in a folder as the cluster's administrator.
func runScript(t *testing.T, folder, script string) string {
	t.Helper()
	cmd := cluster.Command(t.Context(), "bash", "-euc", strings.ReplaceAll(script, " oci://", " --plain-http oci://"))
	cmd.Dir, cmd.Env = folder, append(cmd.Env, "REGISTRY="+os.Getenv("REGISTRY"))
	out, err := lab.Output(cmd)
	check(t, err)
	return out
}

// administer is runScript with the plugin in the folder's bin, and with the version that docs/install.md expects to be set.
func administer(t *testing.T, folder, script string) string {
	t.Helper()
	return runScript(t, folder, "PATH=$PWD/bin:$PATH VERSION="+publishedVersion+"\n"+script)
}

// removeCulvert leaves a cluster that has no release, no CA and no way to edge nodes.
func removeCulvert(t *testing.T) {
	t.Helper()
	uninstall(t)
	kubectl(t, "delete", "namespace", lab.Namespace)
	check(t, noTrace(t, lab.Cloud1))
}

// loadImage loads an archive on a node, as docs/install.md says.
func loadImage(t *testing.T, node *lab.Node, file string) {
	t.Helper()
	archive, err := os.Open(file)
	check(t, err)
	load := node.Command(t.Context(), "sh", "-ec", steps(t, "images import", "FILE", "-"))
	load.Stdin = archive
	_, err = lab.Output(load)
	check(t, errors.Join(err, archive.Close()))
}

// testInstallFromSource begins on a cluster without Culvert.
func testInstallFromSource(t *testing.T, clone string) {
	runIn(t, clone, "bash", "-euc", steps(t, "make images"))
	for name, c := range map[string]component{lab.Cloud1: server, lab.EdgeA: agent, lab.EdgeB: agent, lab.EdgeC: agent} {
		node, file := cluster.Node(name), fmt.Sprintf("culvert-%s.tar", c)
		undo(t, func(ctx context.Context) error {
			_, err := node.Run(ctx, "ctr", "--namespace=k8s.io", "images", "import", cluster.Path("images", file))
			return err
		})
		shell(t, name, fmt.Sprintf("ctr --namespace=k8s.io images remove culvert.dev/culvert-%s:%s", c, tree(clone).version(t)))
		loadImage(t, node, filepath.Join(clone, "dist", "images", file))
	}
	administer(t, clone, steps(t, "helm install culvert charts/culvert", "NODE", lab.EdgeA))
	awaitLinked(t)
	check(t, tryExec(t, lab.EdgeA))
}

// TestLongUpgrade checks what an upgrade keeps, and rolls one back.
func testUpgradeFromRegistry(t *testing.T) {
	administer(t, t.TempDir(), upgradeSteps(t, "helm upgrade culvert oci://", "values.yaml", saved(t, "")))
	awaitPod(t, server, lab.Cloud1, func(pod *corev1.Pod) bool { return runsVersion(pod, publishedVersion) })
	awaitLog(t, server, lab.Cloud1, publishedVersion)
}

func testInstallFromArchives(t *testing.T, images, downloads string) {
	removeCulvert(t)
	check(t, os.Mkdir(filepath.Join(downloads, "bin"), 0o755))
	administer(t, downloads, steps(t, "helm install culvert oci://"))
	awaitLinked(t)
	check(t, tryExec(t, lab.EdgeA))
	check(t, contains(awaitPod(t, agent, lab.EdgeA, running).Status.ContainerStatuses[0].ImageID, images+"/culvert-agent@sha256:"))

	plugin := steps(t, "sha256sum", "sudo ", "", "/usr/local/bin", "bin", "amd64", runtime.GOARCH)
	check(t, contains(administer(t, downloads, plugin), publishedVersion))
	for _, program := range []string{"culvert-server", "culvert-agent"} {
		runIn(t, downloads, "tar", "-xzf", fmt.Sprintf("%s_%s_linux_%s.tar.gz", program, publishedVersion, runtime.GOARCH), program)
		check(t, contains(runIn(t, downloads, "./"+program, "--version"), publishedVersion))
	}

	pushed := administer(t, downloads, `helm template culvert oci://$REGISTRY/charts/culvert --version $VERSION`)
	check(t, contains(pushed, administer(t, downloads, `helm template culvert culvert-$VERSION.tgz`)))
}
