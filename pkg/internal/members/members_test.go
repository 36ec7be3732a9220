package members

import (
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

// The fixtures are what format 1 looks like, and must never be regenerated: a
// new format gets a new folder. test/chart holds the CRD's schema to them too.
func fixture[T any](t *testing.T, name string) (object *T, text string) {
	t.Helper()
	data, err := os.ReadFile("testdata/format-1/" + name)
	if err == nil {
		err = yaml.UnmarshalStrict(data, &object)
	}
	if err != nil {
		t.Fatal(err)
	}
	return object, string(data)
}

func TestFormat1MemberClusterIsReadAndWrittenWhole(t *testing.T) {
	member, stored := fixture[MemberCluster](t, "membercluster.yaml")
	status := member.Status
	if status.ClusterID != "3b1d0c52-7a44-4f6b-8a0e-6c9d2f5e4a17" || !strings.Contains(status.CertificateAuthority, "BEGIN CERTIFICATE") ||
		status.Agents != 2 || status.KubernetesVersion != "v1.34.3" ||
		!meta.IsStatusConditionTrue(status.Conditions, Connected) || !meta.IsStatusConditionTrue(status.Conditions, APIServerHealthy) {
		t.Errorf("read %+v", status)
	}
	clone := member.DeepCopyObject()
	member.Labels["region"], member.Status.Conditions[0].Reason = "changed", "Changed"
	if written, err := yaml.Marshal(clone); err != nil || string(written) != stored {
		t.Errorf("wrote this, with error %v:\n%s", err, written)
	}
}

func TestFormat1Token(t *testing.T) {
	secret, _ := fixture[corev1.Secret](t, "token.yaml")
	token := ReadToken(secret)
	if secret.Name != TokenSecret("shop-1") || secret.Type != TokenType ||
		!token.Matches("example-token-of-format-1") || !token.Expires.Equal(time.Date(2000, 1, 1, 1, 0, 0, 0, time.UTC)) {
		t.Errorf("read %+v", token)
	}
}

func TestTokensWrittenByHand(t *testing.T) {
	const good = "twenty-characters-ok"
	created := metav1.NewTime(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC))
	read := func(token, expiration string) Token {
		return ReadToken(&corev1.Secret{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: created}, Data: map[string][]byte{"token": []byte(token), "expiration": []byte(expiration)}})
	}
	if token := read(good+"\n", ""); !token.Matches(good) || token.Matches(good+"x") || token.Expires.Sub(created.Time) != 24*time.Hour {
		t.Errorf("with a line break and no expiration: %+v", token)
	}
	for _, bad := range [][2]string{{"", ""}, {"short", ""}, {good, "tomorrow"}} {
		if token := read(bad[0], bad[1]); token.Matches(bad[0]) || token.Fault == "" {
			t.Errorf("%q admits its holder, or does not say why not", bad)
		}
	}
	if (Token{}).Matches("") {
		t.Error("no token matches no Secret")
	}
}

func TestHosts(t *testing.T) {
	for _, target := range []Target{{Member: "shop-1"}, {Member: "svc", Service: "monitoring/prometheus"}} {
		if got, ok := ParseHost(strings.ToUpper(target.Host()) + "."); !ok || got != target {
			t.Errorf("%s: got %+v", target.Host(), got)
		}
	}
	for _, host := range []string{"", "shop-1", Domain, "." + Domain, "a.b." + Domain, "a.b.pod.c." + Domain, "a_b." + Domain, "shop." + Domain + ".example", "10.0.0.1"} {
		if got, ok := ParseHost(host); ok {
			t.Errorf("%q: got %+v", host, got)
		}
	}
}

func TestAnAgentsWordsAreBoundedAndPlain(t *testing.T) {
	health, ok := ParseHealth(map[string]string{"problem": "\x1b[2Jé\n" + strings.Repeat("x", 1000), "kubernetes": strings.Repeat("\xff", 1000)})
	if !ok || len(health.Problem) > 300 || len(health.Version) > 64 || strings.ContainsAny(health.Problem, "\x1bé\n") {
		t.Errorf("got %+v", health)
	}
	if _, ok := ParseHealth(map[string]string{"other": "news"}); ok {
		t.Error("a notice of another kind counts as good health")
	}
}
