package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// APIServerPort is where the apiserver listens on ControlPlane.
	APIServerPort = 6443

	etcdAddress  = "127.0.0.1:2379"
	serviceCIDRs = "10.96.0.0/16,fd00:96::/112"
	podCIDRs     = "10.244.0.0/16,fd00:244::/32"
)

// APIServer is what may differ between runs of the apiserver. With the zero
// value it dials kubelets by InternalIP and verifies their certificates.
type APIServer struct {
	// Flags follow the lab's own, and override those that take a single value.
	Flags []string
	// DNS becomes the pod's dnsConfig, with dnsPolicy None, and makes it dial kubelets by Hostname.
	DNS *corev1.PodDNSConfig
	// SkipKubeletVerification leaves out --kubelet-certificate-authority.
	SkipKubeletVerification bool
}

// APIServerFlags returns the command line of an apiserver, less its name.
func (l *Lab) APIServerFlags(a APIServer) []string {
	addressTypes := "InternalIP,ExternalIP,Hostname"
	if a.DNS != nil {
		addressTypes = "Hostname,InternalIP,ExternalIP"
	}
	flags := []string{
		"--advertise-address=" + l.ControlPlane().IPv4().String(),
		"--etcd-servers=http://" + etcdAddress,
		"--service-cluster-ip-range=" + serviceCIDRs,
		"--allow-privileged",
		"--authorization-mode=Node,RBAC",
		"--enable-admission-plugins=NodeRestriction",
		"--client-ca-file=" + l.Path("ca.crt"),
		"--tls-cert-file=" + l.Path("apiserver.crt"),
		"--tls-private-key-file=" + l.Path("apiserver.key"),
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + l.Path("service-accounts.crt"),
		"--service-account-signing-key-file=" + l.Path("service-accounts.key"),
		"--kubelet-client-certificate=" + l.Path("kubelet-client.crt"),
		"--kubelet-client-key=" + l.Path("kubelet-client.key"),
		"--kubelet-preferred-address-types=" + addressTypes,
		"--requestheader-client-ca-file=" + l.Path("front-proxy.crt"),
		"--requestheader-username-headers=X-Remote-User",
		"--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
		"--proxy-client-cert-file=" + l.Path("front-proxy.crt"),
		"--proxy-client-key-file=" + l.Path("front-proxy.key"),
	}
	if !a.SkipKubeletVerification {
		flags = append(flags, "--kubelet-certificate-authority="+l.Path("ca.crt"))
	}
	return append(flags, a.Flags...)
}

func etcdFlags(dataDir string) []string {
	return []string{"--data-dir=" + dataDir, "--unsafe-no-fsync", "--heartbeat-interval=50", "--election-timeout=250",
		"--listen-client-urls=http://" + etcdAddress, "--advertise-client-urls=http://" + etcdAddress}
}

func (l *Lab) startBare(ctx context.Context, a APIServer) error {
	l.report("Starting etcd and the apiserver")
	h, err := l.AddHost(ctx, Cloud1, Cloud)
	if err != nil {
		return err
	}
	if err := h.Start("etcd", "etcd", etcdFlags(h.Path("etcd"))...); err != nil {
		return err
	}
	return l.StartAPIServer(ctx, a)
}

func (l *Lab) startControlPlane(ctx context.Context, n *Node, a APIServer) error {
	// The endpoint is on loopback, and so never the source of the host's own connections.
	v4, v6 := Cloud.Address(endpointNumber)
	if err := n.IP(ctx, fmt.Sprintf("address add %s dev lo", v4), fmt.Sprintf("address add %s dev lo", v6)); err != nil {
		return err
	}
	if err := l.Router().IP(ctx, fmt.Sprintf("route add %s via %s", v6, n.IPv6())); err != nil {
		return err
	}
	if err := errors.Join(l.holdEndpoint(ctx, true), n.boot(ctx)); err != nil {
		return err
	}
	if err := n.Start("etcd", "etcd", etcdFlags("/var/lib/etcd")...); err != nil {
		return err
	}
	if err := l.writeAPIServerPod(a); err != nil {
		return err
	}
	if err := n.startKubelet(); err != nil {
		return err
	}
	if err := l.awaitAPIServer(ctx); err != nil {
		return err
	}
	shared := []string{"--kubeconfig=" + l.Path("controllers.kubeconfig"), "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400"}
	return errors.Join(
		n.Start("kube-scheduler", "kube-scheduler", shared...),
		n.Start("kube-controller-manager", "kube-controller-manager", append(shared,
			"--root-ca-file="+l.Path("ca.crt"), "--flex-volume-plugin-dir=/var/lib/flex",
			"--cluster-signing-cert-file="+l.Path("ca.crt"), "--cluster-signing-key-file="+l.Path("ca.key"),
			"--service-account-private-key-file="+l.Path("service-accounts.key"))...))
}

// holdEndpoint makes new connections to the control-plane endpoint wait, as a
// load balancer might. Only the cluster's own daemons use that address. Refused
// instead, they would back off for up to a minute after each apiserver restart.
//
// A kubelet that waits for the API starts no static pod, so the apiserver's own
// can be spared. It is the only one to use IPv6 from that host.
func (l *Lab) holdEndpoint(ctx context.Context, spareKubelet bool) error {
	v4, v6 := Cloud.Address(endpointNumber)
	commands := []string{
		"add table inet endpoint",
		"add chain inet endpoint hold { type filter hook input priority filter; }",
		"flush chain inet endpoint hold",
		fmt.Sprintf("add rule inet endpoint hold ip daddr %s tcp flags syn drop", v4),
		fmt.Sprintf("add rule inet endpoint hold ip6 daddr %s tcp flags syn drop", v6),
	}
	if spareKubelet {
		commands = append(commands, `insert rule inet endpoint hold iifname "lo" meta nfproto ipv6 accept`)
	}
	return l.ControlPlane().NFT(ctx, commands...)
}

func (l *Lab) awaitAPIServer(ctx context.Context) error {
	if !l.bare() {
		if err := Await(ctx, "the apiserver's pod", func(context.Context) error {
			if pids, err := l.Node(Cloud1).Processes("kube-apiserver"); err != nil || len(pids) > 0 {
				return err
			}
			return errors.New("the kubelet has not started it")
		}); err != nil {
			return err
		}
		if err := l.holdEndpoint(ctx, false); err != nil {
			return err
		}
	}
	if err := Await(ctx, "the apiserver", func(ctx context.Context) error {
		return l.Client.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Timeout(5 * time.Second).Do(ctx).Error()
	}); err != nil {
		return err
	}
	return l.ControlPlane().NFT(ctx, "add table inet endpoint", "delete table inet endpoint")
}

func (l *Lab) bare() bool { return l.ControlPlane().record().Node == nil }

func (l *Lab) apiServerManifest() string {
	return l.ControlPlane().Path("manifests", "kube-apiserver.json")
}

// StartAPIServer starts the apiserver, in place of any that runs, and waits until it is ready.
func (l *Lab) StartAPIServer(ctx context.Context, a APIServer) error {
	err := l.StopAPIServer(ctx)
	if err != nil {
		return err
	}
	if l.bare() {
		err = l.ControlPlane().Start("kube-apiserver", "env", append([]string{"GOGC=300", "kube-apiserver"}, l.APIServerFlags(a)...)...)
	} else {
		err = l.writeAPIServerPod(a)
	}
	if err != nil {
		return err
	}
	return l.awaitAPIServer(ctx)
}

// StopAPIServer stops the apiserver until StartAPIServer.
func (l *Lab) StopAPIServer(ctx context.Context) error {
	h := l.ControlPlane()
	if l.bare() {
		return h.Stop(ctx, "kube-apiserver")
	}
	if err := l.holdEndpoint(ctx, true); err != nil {
		return err
	}
	if err := os.Remove(l.apiServerManifest()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return Await(ctx, "the apiserver to stop", func(ctx context.Context) error {
		// Asked politely, it would linger over its watches.
		if found, err := l.Node(Cloud1).Signal("kube-apiserver", syscall.SIGKILL); err != nil || found {
			return errors.Join(err, errors.New("still running"))
		}
		if conn, err := h.DialContext(ctx, "tcp", netip.AddrPortFrom(h.IPv4(), APIServerPort).String()); err == nil {
			conn.Close()
			return errors.New("still listening")
		}
		return nil
	})
}

// writeAPIServerPod makes the apiserver a static pod, as kubeadm does, so that
// its resolv.conf and hosts file are the kubelet's work.
func (l *Lab) writeAPIServerPod(a APIServer) error {
	binary, err := realPath("kube-apiserver")
	if err != nil {
		return err
	}
	pod := BusyboxPod("kube-apiserver", "", append([]string{"/kube-apiserver"}, l.APIServerFlags(a)...)...)
	pod.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
	pod.Namespace = metav1.NamespaceSystem
	pod.Annotations = map[string]string{"started": strconv.FormatInt(time.Now().UnixNano(), 10)} // a new pod each time
	pod.Spec.HostNetwork = true
	if a.DNS != nil {
		pod.Spec.DNSPolicy, pod.Spec.DNSConfig = corev1.DNSNone, a.DNS
	}
	container := &pod.Spec.Containers[0]
	container.Env = []corev1.EnvVar{{Name: "GOGC", Value: "200"}}
	container.Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("250m")}
	mount := func(source, target string, kind corev1.HostPathType) {
		name := "v" + strconv.Itoa(len(pod.Spec.Volumes))
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name,
			VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: source, Type: &kind}}})
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: target})
	}
	mount(binary, "/kube-apiserver", corev1.HostPathFile)
	mount(l.dir, l.dir, corev1.HostPathDirectory)
	mount("/run/culvert", "/run/culvert", corev1.HostPathDirectoryOrCreate)
	for _, libraries := range []string{"/lib", "/lib64"} { // Some builds of it are not static.
		if _, err := os.Stat(libraries); err == nil {
			mount(libraries+"/", libraries, corev1.HostPathUnset)
		}
	}
	return writeJSON(l.apiServerManifest(), pod)
}
