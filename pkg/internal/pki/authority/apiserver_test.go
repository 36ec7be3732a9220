//go:build e2e && long

package authority

import (
	"context"
	"crypto/x509"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/test/lab"
	"culvert.dev/culvert/test/prereq"
)

// TestLongAgainstARealAPIServer covers what the fake cannot: the apiserver's
// validation of CSRs, what it records of a token, and the least RBAC that works.
func TestLongAgainstARealAPIServer(t *testing.T) {
	prereq.Root(t)
	prereq.Tools(t, lab.Programs(true)...)
	l, err := lab.Up(t.Context(), lab.Options{Name: "pki", Bare: true})
	must(t, err)
	defer l.Close()

	ctx, cancel := context.WithTimeout(klog.NewContext(t.Context(), klog.Logger{}), 5*time.Minute)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	await := func(what string, check func() error) {
		t.Helper()
		began := time.Now()
		must(t, lab.Await(ctx, what, func(context.Context) error { return check() }))
		t.Logf("%s: %s", what, time.Since(began).Round(100*time.Millisecond))
	}
	hold := func(client kubernetes.Interface, role pki.Role, node string) *pki.Holder {
		holder, err := pki.NewHolder(ctx, pki.HolderOptions{Client: client, Role: role, Name: node})
		must(t, err)
		running.Go(func() { holder.Run(ctx) })
		return holder
	}
	trust := func() *pki.Trust {
		object, err := l.Client.CoreV1().ConfigMaps(namespace).Get(ctx, pki.InfoName, metav1.GetOptions{})
		must(t, err)
		info, err := pki.ParseInfo(object.Data)
		must(t, err)
		return info.Trust
	}
	lead := func(client kubernetes.Interface, lifetime time.Duration) (resign func()) {
		a, err := New(Options{
			Client: client, Namespace: namespace, SecretName: secretName, AgentAccount: "culvert-agent", ServerAccount: "culvert-server",
			Lifetime: lifetime, MaxCSRsPerNode: 10, NodeUID: func(name string) (string, bool) { return "uid-of-" + name, true },
		})
		must(t, err)
		term, cancel := context.WithCancel(ctx)
		done := make(chan struct{})
		running.Go(func() { a.Run(term); close(done) })
		return func() { must(t, a.Problem()); cancel(); <-done }
	}

	grant(ctx, t, l.Client)
	serverClient, agentClient := podClient(ctx, t, l, "culvert-server", "cloud-1"), podClient(ctx, t, l, "culvert-agent", "edge-1")
	resign := lead(serverClient, time.Minute)
	server, agent := hold(serverClient, pki.Server, "cloud-1"), hold(agentClient, pki.Agent, "edge-1")
	await("the server's certificate", server.Waiting)
	await("the agent's certificate", agent.Waiting)

	for reason, holder := range map[string]*pki.Holder{reasonOtherNode: hold(agentClient, pki.Agent, "edge-2"), reasonRequester: hold(agentClient, pki.Server, "edge-1")} {
		await("denial for "+reason, func() error {
			if err := holder.Waiting(); err == nil || !strings.Contains(err.Error(), reason) {
				return fmt.Errorf("waiting for: %w", err)
			}
			return nil
		})
	}

	old, began := trust().Roots()[0], time.Now()
	demand := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"now"}}}`, RotateAnnotation)
	_, err = l.Client.CoreV1().Secrets(namespace).Patch(ctx, secretName, types.MergePatchType, demand, metav1.PatchOptions{})
	must(t, err)
	for current := trust(); len(current.Roots()) > 1 || current.Roots()[0].Equal(old); current = trust() {
		for role, holder := range map[pki.Role]*pki.Holder{pki.Server: server, pki.Agent: agent} {
			holder.SetTrust(current)
			must(t, holder.Waiting())
			must(t, current.Verify([]*x509.Certificate{holder.Current().Leaf}, role))
		}
		time.Sleep(250 * time.Millisecond)
	}
	t.Logf("a rotation: %s", time.Since(began).Round(time.Second))

	resign()
	lead(serverClient, time.Hour)
	began = time.Now()
	var holders []*pki.Holder
	for i := range 1000 {
		config, node := l.Config(), fmt.Sprint("node-", i)
		config.ContentType = runtime.ContentTypeProtobuf
		config.Impersonate = rest.ImpersonationConfig{UserName: "system:node:" + node, Groups: []string{"system:nodes"}}
		holders = append(holders, hold(connect(t, config), pki.Agent, node))
	}
	for _, holder := range holders {
		if changed := holder.Changed(); holder.Current() == nil {
			select {
			case <-changed:
			case <-ctx.Done():
				t.Fatal(holder.Waiting())
			}
		}
	}
	t.Logf("certificates for %d new agents: %s", len(holders), time.Since(began).Round(100*time.Millisecond))
}

func connect(t *testing.T, config *rest.Config) kubernetes.Interface {
	client, err := kubernetes.NewForConfig(config)
	must(t, err)
	return client
}

// podClient has the token that a kubelet would give such a pod.
func podClient(ctx context.Context, t *testing.T, l *lab.Lab, account, node string) kubernetes.Interface {
	core, meta := l.Client.CoreV1(), metav1.ObjectMeta{Name: account}
	_, err := core.ServiceAccounts(namespace).Create(ctx, &corev1.ServiceAccount{ObjectMeta: meta}, metav1.CreateOptions{})
	must(t, err)
	spec := corev1.PodSpec{NodeName: node, ServiceAccountName: account, Containers: []corev1.Container{{Name: "main", Image: lab.BusyboxImage}}}
	pod, err := core.Pods(namespace).Create(ctx, &corev1.Pod{ObjectMeta: meta, Spec: spec}, metav1.CreateOptions{})
	must(t, err)
	bound := authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}}
	token, err := core.ServiceAccounts(namespace).CreateToken(ctx, account, &authenticationv1.TokenRequest{Spec: bound}, metav1.CreateOptions{})
	must(t, err)

	config := rest.AnonymousClientConfig(l.Config())
	config.BearerToken, config.ContentType, config.QPS, config.Burst = token.Status.Token, runtime.ContentTypeProtobuf, 200, 400
	return connect(t, config)
}

func grant(ctx context.Context, t *testing.T, admin kubernetes.Interface) {
	_, err := admin.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, metav1.CreateOptions{})
	must(t, err)
	rule := func(group, resources, verbs string, names ...string) rbacv1.PolicyRule {
		return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs), ResourceNames: names}
	}
	const group, csrs = "certificates.k8s.io", "certificatesigningrequests"
	agent := []rbacv1.PolicyRule{rule(group, csrs, "create get watch")}
	server := []rbacv1.PolicyRule{
		rule(group, csrs, "create get list watch delete"),
		rule(group, csrs+"/approval "+csrs+"/status", "update"),
		rule(group, "signers", "approve sign", pki.Agent.SignerName(), pki.Server.SignerName()),
		rule("", "secrets", "get list watch create patch update", secretName),
		rule("", "configmaps", "get list watch create patch", pki.InfoName),
	}
	for subject, rules := range map[rbacv1.Subject][]rbacv1.PolicyRule{
		{Kind: rbacv1.ServiceAccountKind, Namespace: namespace, Name: "culvert-server"}: server,
		{Kind: rbacv1.ServiceAccountKind, Namespace: namespace, Name: "culvert-agent"}:  agent,
		{Kind: rbacv1.GroupKind, Name: "system:nodes"}:                                  agent,
	} {
		meta := metav1.ObjectMeta{Name: "for-" + subject.Name}
		_, err := admin.RbacV1().ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: rules}, metav1.CreateOptions{})
		must(t, err)
		binding := &rbacv1.ClusterRoleBinding{ObjectMeta: meta, Subjects: []rbacv1.Subject{subject}, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name}}
		_, err = admin.RbacV1().ClusterRoleBindings().Create(ctx, binding, metav1.CreateOptions{})
		must(t, err)
	}
}
