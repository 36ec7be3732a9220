package server

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/server/internal/links"
	"culvert.dev/culvert/test/testkit"
)

const revokedList = "revoked"

func (r *rig) revoke(text string) {
	client := r.api.CoreV1().ConfigMaps("culvert-system")
	list := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: revokedList}, Data: map[string]string{"nodes": text}}
	if _, err := client.Update(r.Context(), list, metav1.UpdateOptions{}); err != nil {
		testkit.Must(client.Create(r.Context(), list, metav1.CreateOptions{}))
	}
}

func TestRevokingANodeEndsItsLinkAtEveryReplica(t *testing.T) {
	r := newRig(t, "one", "two")
	a, b := r.linkAgent("a", r.replicas[0]), r.linkAgent("b", r.replicas[0])
	paths := []io.ReadWriter{r.open(r.replicas[0], "a", "a"), r.open(r.replicas[1], "a", "a")}
	bystander := r.open(r.replicas[1], "b", "b")

	r.revoke("- \"Node/A\"\r\n- gone\r\n")
	r.awaitRefusal(a, "node a is revoked")
	for _, path := range paths {
		if err := echo(path); err == nil || errors.Is(err, io.EOF) {
			t.Errorf("an open stream: got %v, want a reset", err)
		}
	}
	testkit.Check(t, echo(bystander))

	r.revoke("a_ b") // A damaged list adds, and takes nothing off.
	r.awaitRefusal(b, "node b is revoked")
	for _, each := range r.replicas {
		r.await("a and b to be revoked", func() bool { return each.cluster.Revoked("b") && each.cluster.Revoked("a") })
		testkit.Check(t, each.ready())
	}

	r.revoke("")
	r.awaitKnown(a, links.Node("a"), 1)
	r.open(r.replicas[1], "a", "a")
}

func TestAServerLinksNoNodeBeforeItHasReadTheRevokedOnes(t *testing.T) {
	r := newRig(t)
	testkit.Check(t, r.api.CoreV1().ConfigMaps("culvert-system").Delete(t.Context(), revokedList, metav1.DeleteOptions{}))
	p := r.launchReplica("one")
	a := r.startAgent("a", r.ca.Credentials(pki.Agent, "a", "uid-a"), p)
	r.awaitRefusal(a, "ConfigMap revoked: it is missing")

	r.revoke("b c_d")
	r.awaitRefusal(a, `"c_d" is not a node's name`)
	if says := fmt.Sprint(p.ready()); !strings.Contains(says, "c_d") {
		t.Errorf("/readyz says %s", says)
	}

	r.revoke("b")
	r.await("the link", func() bool { return p.held(links.Node("a")) != nil })
}
