package chart_test

import (
	"path"
	"reflect"
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

func want[T any](t *testing.T, what string, got, wanted T) {
	t.Helper()
	if !reflect.DeepEqual(got, wanted) {
		t.Errorf("%s: got %+v, want %+v", what, got, wanted)
	}
}

// wantConfined checks that a container is root only if it holds capabilities, and holds no others.
func wantConfined(t *testing.T, container corev1.Container, capabilities ...corev1.Capability) {
	t.Helper()
	id := int64(65532)
	if len(capabilities) > 0 {
		id = 0
	}
	want(t, container.Name+"'s security context", container.SecurityContext, &corev1.SecurityContext{
		RunAsNonRoot:             new(id != 0),
		RunAsUser:                &id,
		RunAsGroup:               &id,
		AllowPrivilegeEscalation: new(false),
		ReadOnlyRootFilesystem:   new(true),
		SeccompProfile:           &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: capabilities},
	})
}

func hostPaths(pod corev1.PodSpec) []string {
	var paths []string
	for _, volume := range pod.Volumes {
		if volume.HostPath != nil {
			paths = append(paths, volume.HostPath.Path)
		}
	}
	return paths
}

func TestServerHasOnlyThePrivilegesItNeeds(t *testing.T) {
	for name, tc := range map[string]struct {
		values       string
		hostNetwork  bool
		intercept    string
		capabilities []corev1.Capability
		hostPaths    []string
	}{
		"default":         {"", true, "true", []corev1.Capability{"NET_ADMIN", "NET_RAW"}, []string{"/run/xtables.lock"}},
		"no interception": {"intercept: {enabled: false}", true, "false", nil, nil},
		"on port 443":     {"{intercept: {enabled: false}, server: {listen: {link: 443}}}", true, "false", []corev1.Capability{"NET_BIND_SERVICE"}, nil},
		"deployment":      {deployment, false, "false", nil, nil},
	} {
		t.Run(name, func(t *testing.T) {
			pod := render(t, tc.values).pod(t, "culvert-server")
			wantConfined(t, pod.Containers[0], tc.capabilities...)
			want(t, "host network", pod.HostNetwork, tc.hostNetwork)
			want(t, "host paths", hostPaths(pod), tc.hostPaths)
			want(t, "--intercept", flags(pod.Containers[0].Args)["intercept"], tc.intercept)
		})
	}
}

func TestAgentIsUnprivileged(t *testing.T) {
	pod := render(t, "").pod(t, "culvert-agent")
	wantConfined(t, pod.Containers[0])
	want(t, "host paths", hostPaths(pod), []string{"/etc/resolv.conf", "/etc/hosts"})
	for _, mount := range pod.Containers[0].VolumeMounts {
		want(t, mount.Name+" is read-only", mount.ReadOnly, mount.Name != "state" && mount.Name != "run")
	}
}

func TestOnlyAnInitContainerGetsPrivilegesForBBR(t *testing.T) {
	const off, plain = "link: {loadBBR: false}\n", "intercept: {enabled: false}\n"
	for _, tc := range []struct {
		values, workload string
		capabilities     []corev1.Capability // none: no init container
	}{
		{"", "culvert-agent", []corev1.Capability{"CHOWN", "NET_ADMIN"}},
		{off, "culvert-agent", nil},
		{off + "agent: {stateHostPath: /var/lib/culvert}", "culvert-agent", []corev1.Capability{"CHOWN"}},
		{"", "culvert-server", nil},
		{plain, "culvert-server", []corev1.Capability{"NET_ADMIN"}},
		{plain + off, "culvert-server", nil},
		{deployment, "culvert-server", nil},
	} {
		inits := render(t, tc.values).pod(t, tc.workload).InitContainers
		want(t, tc.workload+"'s init containers with "+tc.values, len(inits), min(len(tc.capabilities), 1))
		for _, container := range inits {
			wantConfined(t, container, tc.capabilities...)
		}
	}
}

func TestAgentStaysUnprivilegedWithStateOnTheHost(t *testing.T) {
	pod := render(t, "agent: {stateHostPath: /var/lib/culvert-agent}").pod(t, "culvert-agent")
	wantConfined(t, pod.Containers[0])
	wantConfined(t, pod.InitContainers[0], "CHOWN", "NET_ADMIN")
	want(t, "host paths", hostPaths(pod), []string{"/var/lib/culvert-agent", "/etc/resolv.conf", "/etc/hosts"})
}

func TestAgentGetsPrivateCAsWhereGoLooksForRoots(t *testing.T) {
	pod := render(t, "agent: {caConfigMap: site-ca}").pod(t, "culvert-agent")
	want(t, "mounted", slices.Contains(pod.Containers[0].VolumeMounts, corev1.VolumeMount{Name: "roots", MountPath: "/etc/pki/tls/certs", ReadOnly: true}), true)
	want(t, "volume", slices.ContainsFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == "roots" && v.ConfigMap.Name == "site-ca" }), true)
}

func TestPodsNeedNoClusterDNS(t *testing.T) {
	for _, values := range []string{"", deployment} {
		r := render(t, values)
		want(t, "server", r.pod(t, "culvert-server").DNSPolicy, corev1.DNSDefault)
		want(t, "agent", r.pod(t, "culvert-agent").DNSPolicy, corev1.DNSDefault)
	}
}

func TestProbesAskWhereTheProgramsListen(t *testing.T) {
	r := render(t, everything)
	agent, server := r.container(t, "culvert-agent"), r.container(t, "culvert-server")
	health := agent.ReadinessProbe.HTTPGet
	want(t, "agent's probe", health.Host+":"+health.Port.String(), flags(agent.Args)["health-address"])
	want(t, "a probe that would kill an agent whose port is taken", agent.LivenessProbe, nil)
	for _, probe := range []*corev1.Probe{server.ReadinessProbe, server.LivenessProbe} {
		want(t, "server's probe", probe.HTTPGet.Port.IntValue(), 20004)
	}
	// A liveness probe on /readyz would restart a program that is only waiting.
	want(t, "liveness path", server.LivenessProbe.HTTPGet.Path, "/healthz")
	for _, container := range []corev1.Container{agent, server} {
		want(t, "readiness path", container.ReadinessProbe.HTTPGet.Path, "/readyz")
	}
}

func TestRollouts(t *testing.T) {
	for _, tc := range []struct{ values, workload, surge, unavailable string }{
		{"", "culvert-server", "1", "0"},
		{"", "culvert-agent", "100%", "0"},
		{"agent: {maxUnavailable: 50, surge: 'Yes'}", "culvert-agent", "50", "0"},
		{"agent: {maxUnavailable: 50, surge: false}", "culvert-agent", "0", "50"},
	} {
		r, what := render(t, tc.values), tc.workload+" with "+tc.values
		update := get[*appsv1.DaemonSet](t, r, tc.workload).Spec.UpdateStrategy.RollingUpdate
		want(t, what, []string{update.MaxSurge.String(), update.MaxUnavailable.String()}, []string{tc.surge, tc.unavailable})
		want(t, "the wait, at which a surge can stall, of "+what, get[*appsv1.DaemonSet](t, r, tc.workload).Spec.MinReadySeconds, 0)
		container := r.container(t, tc.workload)
		want(t, "host ports of "+what, container.Ports, nil)
		want(t, "startup probe of "+what, container.StartupProbe != nil, tc.surge != "0")
	}
}

// In a directory that two pods share, the old one's file would pass for the new one's.
func TestEachPodHasItsOwnStartedFile(t *testing.T) {
	r := render(t, everything)
	for _, workload := range []string{"culvert-server", "culvert-agent"} {
		pod, container := r.pod(t, workload), r.container(t, workload)
		file := container.Env[slices.IndexFunc(container.Env, func(v corev1.EnvVar) bool { return v.Name == "CULVERT_STARTED_FILE" })].Value
		mount := container.VolumeMounts[slices.IndexFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == path.Dir(file) })]
		want(t, workload, !mount.ReadOnly && slices.ContainsFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name && v.EmptyDir != nil }), true)
	}
}

func TestAPodHasTimeToDrain(t *testing.T) {
	r := render(t, "{server: {drainTimeout: 0}, agent: {drainTimeout: 1h}}")
	want(t, "server's flag", flags(r.container(t, "culvert-server").Args)["drain-timeout"], "0s")
	want(t, "server's grace", *r.pod(t, "culvert-server").TerminationGracePeriodSeconds, 15)
	want(t, "agent's variable", slices.Contains(r.container(t, "culvert-agent").Env, corev1.EnvVar{Name: "CULVERT_DRAIN_TIMEOUT", Value: "1h"}), true)
	want(t, "agent's grace", *r.pod(t, "culvert-agent").TerminationGracePeriodSeconds, 3610)
}

func TestServicesSelectByTheLabelOnlyIfServersKeepIt(t *testing.T) {
	for values, wanted := range map[string]string{"": "true", deployment: "", "admissionPolicy: {enabled: false}": ""} {
		r := render(t, values)
		want(t, "flag with "+values, flags(r.container(t, "culvert-server").Args)["label-serving"], wanted)
		for _, service := range all[*corev1.Service](r) {
			want(t, service.Name+" with "+values, service.Spec.Selector["culvert.dev/serving"], wanted)
		}
	}
}

func TestChangesThatRestartNoPod(t *testing.T) {
	before := render(t, "")
	ports := render(t, "ports: {http: [9100], https: [9443], localhost: [9100]}")
	want(t, "server after a change of ports", ports.pod(t, "culvert-server"), before.pod(t, "culvert-server"))
	want(t, "agent after a change of ports", ports.pod(t, "culvert-agent"), before.pod(t, "culvert-agent"))
	want(t, "Services after a change of ports", all[*corev1.Service](ports), all[*corev1.Service](before))

	want(t, "server after a revocation", render(t, "certificates: {revokedNodes: [a]}").pod(t, "culvert-server"), before.pod(t, "culvert-server"))

	cloud := render(t, "{server: {address: example.com}, certificates: {revokedNodes: [a], lifetime: 1h}, link: {resumeWindow: 1h}}")
	want(t, "agent after a change in the cloud", cloud.pod(t, "culvert-agent"), before.pod(t, "culvert-agent"))
}

func TestGoMemoryLimitFollowsTheContainers(t *testing.T) {
	for values, wanted := range map[string][]string{
		"": {"50331648"},
		"agent: {resources: {limits: {memory: 1.5Gi}}}":          {"1207959552"},
		"agent: {resources: {limits: {memory: 100M}}}":           {"75000000"},
		"agent: {resources: {limits: {memory: 200000000}}}":      {"150000000"},
		"agent: {resources: {limits: null}}":                     nil,
		"agent: {extraEnv: [{name: GOMEMLIMIT, value: '9MiB'}]}": {"9MiB"},
	} {
		var got []string
		for _, variable := range render(t, values).container(t, "culvert-agent").Env {
			if variable.Name == "GOMEMLIMIT" {
				got = append(got, variable.Value)
			}
		}
		want(t, "GOMEMLIMIT with "+values, got, wanted)
	}
}

func TestImages(t *testing.T) {
	r := render(t, "")
	want(t, "server", r.container(t, "culvert-server").Image, "culvert.dev/culvert-server:0.1.0")
	want(t, "agent", r.container(t, "culvert-agent").Image, "culvert.dev/culvert-agent:0.1.0")

	r = render(t, everything)
	want(t, "server", r.container(t, "culvert-server").Image, "registry.example.com:5000/edge/culvert-server:v2")
	want(t, "agent", r.container(t, "culvert-agent").Image, "registry.example.com:5000/edge/culvert-agent:v1")
	for _, workload := range []string{"culvert-server", "culvert-agent"} {
		want(t, "pull secrets", r.pod(t, workload).ImagePullSecrets, []corev1.LocalObjectReference{{Name: "pull"}})
	}
}

func TestNoNodePullsFromThePlaceholderRegistry(t *testing.T) {
	for registry, policy := range map[string]corev1.PullPolicy{
		"null": corev1.PullNever, "Culvert.dev/": corev1.PullNever, "culvert.dev:443/edge": corev1.PullNever,
		"culvert.dev.example.com": corev1.PullIfNotPresent,
	} {
		r := render(t, "agent: {stateHostPath: /var/lib/culvert}", "--set", "image.registry="+registry)
		for _, container := range []corev1.Container{
			r.container(t, "culvert-server"), r.container(t, "culvert-agent"), r.pod(t, "culvert-agent").InitContainers[0],
			renderMember(t, "--set", "image.registry="+registry).container(t, "culvert-member"),
		} {
			want(t, container.Image, container.ImagePullPolicy, policy)
		}
	}
}
