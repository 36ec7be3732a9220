//go:build e2e && long

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"culvert.dev/culvert/hack/oci"
	"culvert.dev/culvert/test/lab"
	"culvert.dev/culvert/test/prereq"
)

// Helpers that run other projects' programs with the files and examples that Culvert ships.

// shipped returns a file of the repository with the edits that a user would
// make to it, given as pairs of old and new text.
func shipped(t *testing.T, name string, edits ...string) string {
	t.Helper()
	text := repositoryFile(t, name)
	for i := 0; i < len(edits); i += 2 {
		check(t, contains(text, edits[i]))
	}
	return strings.NewReplacer(edits...).Replace(text)
}

// example returns the first code block of a page in docs/ that holds the given text.
func example(t *testing.T, page, holding string) string {
	t.Helper()
	for _, block := range regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(repositoryFile(t, "docs/"+page), -1) {
		if strings.Contains(block[1], holding) {
			return block[1]
		}
	}
	t.Fatalf("%s has no example with %q", page, holding)
	return ""
}

func decodeYAML[T any](t *testing.T, text string) (value T) {
	t.Helper()
	check(t, yaml.Unmarshal([]byte(text), &value))
	return value
}

// labFile writes text where nodes and the apiserver can read it, and returns the path.
func labFile(t *testing.T, text string) string {
	t.Helper()
	file, err := os.CreateTemp(cluster.Path(), "*.yaml")
	check(t, err)
	defer file.Close()
	_, err = file.WriteString(text)
	check(t, err)
	return file.Name()
}

// createTLSSecret gives Culvert a certificate from the cluster's CA, and that CA.
func createTLSSecret(t *testing.T, name string, subject lab.Subject) {
	t.Helper()
	pair, err := cluster.Certificate(subject)
	check(t, err)
	base := filepath.Join(t.TempDir(), "tls")
	check(t, pair.Save(base))
	create(t, lab.Namespace, "secret generic", name, "--from-file="+base+".crt", "--from-file="+base+".key", "--from-file="+cluster.Path("ca.crt"))
}

// toolPath returns the file behind a program that "hack/tools.sh callers" provides.
func toolPath(t *testing.T, program string) string {
	t.Helper()
	prereq.Tools(t, program)
	path, err := exec.LookPath(program)
	check(t, err)
	path, err = filepath.EvalSymlinks(path)
	check(t, err)
	return path
}

// loadToolImage gives one node an image that runs a static program.
func loadToolImage(t *testing.T, node, reference, program string) {
	t.Helper()
	tree, archive := oci.Tree{}, cluster.Host(node).Path(program+".tar")
	check(t, tree.Copy("/"+program, toolPath(t, program), 0o755))
	check(t, tree.Save(archive, reference, v1.Config{Entrypoint: []string{"/" + program}}))
	defer os.Remove(archive)
	_, err := cluster.Node(node).Run(t.Context(), "ctr", "--namespace=k8s.io", "images", "import", archive)
	check(t, err)
}

// toolPod returns a pod on cloud-2 that runs one of this machine's programs, with its configuration at /config.
func toolPod(t *testing.T, program, config string, args ...string) *corev1.Pod {
	t.Helper()
	pod := lab.BusyboxPod(program, lab.Cloud2, append([]string{"/" + program}, args...)...)
	mounts := map[string]string{"/" + program: toolPath(t, program), "/config": labFile(t, config)}
	for _, libraries := range []string{"/lib", "/lib64"} { // Some builds are not static.
		if _, err := os.Stat(libraries); err == nil {
			mounts[libraries] = libraries + "/"
		}
	}
	for target, source := range mounts {
		mount(pod, target, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: source}})
	}
	return pod
}

func mount(pod *corev1.Pod, target string, source corev1.VolumeSource) {
	name, container := fmt.Sprint("v", len(pod.Spec.Volumes)), &pod.Spec.Containers[0]
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: target, ReadOnly: true})
}

// runToolPod is runPod that returns the pod's address, and shows its log after a failure.
func runToolPod(t *testing.T, pod *corev1.Pod) (ip string) {
	t.Helper()
	runPod(t, pod)
	showLogsOnFailure(t, pod.Namespace, pod.Name)
	started, err := cluster.Client.CoreV1().Pods(pod.Namespace).Get(t.Context(), pod.Name, metav1.GetOptions{})
	check(t, err)
	return started.Status.PodIP
}

func showLogsOnFailure(t *testing.T, namespace, podPrefix string) {
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("--- %s\n%s", podPrefix, lab.Tail(logsOf(context.Background(), namespace, podPrefix), 30))
		}
	})
}

// logsOf returns what the pods whose names start with a prefix have logged.
func logsOf(ctx context.Context, namespace, podPrefix string) string {
	pods, err := cluster.Client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err.Error()
	}
	var logs strings.Builder
	for _, pod := range pods.Items {
		if strings.HasPrefix(pod.Name, podPrefix) {
			log, _ := cluster.PodLog(&pod)
			logs.WriteString(log)
		}
	}
	return logs.String()
}

// startCoreDNS runs CoreDNS with a hosts plugin, and a ConfigMap mounted at a directory.
func startCoreDNS(t *testing.T, hostsPlugin, namespace, configMap, directory string) resolver {
	t.Helper()
	pod := toolPod(t, "coredns", ".:53 {\n"+hostsPlugin+"\n}\n", "-conf=/config")
	pod.Name, pod.Namespace = "hosts-dns", namespace // The cluster has a CoreDNS already.
	mount(pod, directory, corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: configMap}}})
	return resolver{cluster.ControlPlane(), "udp", runToolPod(t, pod) + ":53"}
}
