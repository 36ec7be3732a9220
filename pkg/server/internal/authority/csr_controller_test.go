package authority

import (
	"crypto/x509"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/util/cert"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/test/testkit"
)

const issued = "Approved:OwnNode Issued"

// issue files the draft and returns the chain that it gets.
func (c *cluster) issue(d *draft) []*x509.Certificate {
	c.t.Helper()
	c.wantStatus(c.submit(d), issued)
	chain, err := cert.ParseCertsPEM(c.csr(d.Name).Status.Certificate)
	testkit.Check(c.t, err)
	return chain
}

func TestCertificatesStateTheRequestersIdentity(t *testing.T) {
	for lifetime, backdating := range map[time.Duration]time.Duration{time.Minute: 6 * time.Second, 720 * time.Hour: 24 * time.Hour} {
		withCluster(t, func(t *testing.T, c *cluster) {
			c.options.Lifetime = lifetime
			c.lead()
			kubelet := c.draft(pki.Agent, "edge-2")
			asKubelet(kubelet, "edge-2")
			expires := time.Now().Add(lifetime).UTC()
			for d, want := range map[*draft]pki.Identity{
				kubelet:                           {Role: pki.Agent, Name: "edge-2", NodeUID: "uid-of-edge-2", Expires: expires},
				c.draft(pki.Agent, "edge-1"):      {Role: pki.Agent, Name: "edge-1", NodeUID: "uid-of-edge-1", Expires: expires},
				c.draft(pki.Server, "cloud-1"):    {Role: pki.Server, Name: "cloud-1", NodeUID: "uid-of-cloud-1", Expires: expires},
				c.draft(pki.Server, "not-cached"): {Role: pki.Server, Name: "not-cached", Expires: expires},
			} {
				chain := c.issue(d)
				testkit.Check(t, c.trust().Verify(chain, want.Role))
				if got, _ := pki.IdentityOf(chain[0]); got != want || len(chain) != 1 {
					t.Errorf("issued %+v in a chain of %d, want %+v alone", got, len(chain), want)
				}
				if got := time.Since(chain[0].NotBefore); got != backdating {
					t.Errorf("backdated by %s, want %s", got, backdating)
				}
			}
		})
	}
}

func TestARequestCanOnlyShortenTheLifetime(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		c.options.Lifetime = time.Hour
		c.lead()
		for seconds, want := range map[int32]time.Duration{600: 10 * time.Minute, 1 << 30: time.Hour} {
			d := c.draft(pki.Agent, "edge-1")
			d.Spec.ExpirationSeconds = &seconds
			if got := time.Until(c.issue(d)[0].NotAfter); got != want {
				t.Errorf("asking for %d s gave %s, want %s", seconds, got, want)
			}
		}
	})
}

func TestSettledAndForeignCSRsCauseNoWork(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		c.lead()
		c.issue(c.draft(pki.Agent, "edge-1"))
		denied, foreign := c.draft(pki.Agent, "edge-1"), c.draft(pki.Agent, "edge-1")
		denied.Spec.Extra, foreign.Spec.SignerName = nil, certificatesv1.KubeAPIServerClientSignerName
		c.wantStatus(c.submit(denied), "Denied:NotBoundToPod")
		c.wantStatus(c.submit(foreign), "")
		c.decide(foreign.Name, certificatesv1.CertificateApproved)

		c.ClearActions()
		c.lead()
		testkit.Advance(time.Hour)
		for _, resource := range []string{"certificatesigningrequests", "secrets", "configmaps"} {
			if writes := c.writes(resource); len(writes) > 0 {
				t.Errorf("a new leader wrote %v", writes)
			}
		}
		c.wantStatus(foreign.Name, "Approved:Kubectl")
	})
}

func TestUnknownNodeIsGivenTimeToAppear(t *testing.T) {
	withCluster(t, func(_ *testing.T, c *cluster) {
		c.lead()
		late, never := c.submit(c.draft(pki.Agent, "late")), c.submit(c.draft(pki.Agent, "never"))
		testkit.Advance(20 * time.Second)
		c.wantStatus(late, "")
		c.nodes.Store("late", "uid")
		testkit.Advance(4 * time.Second)
		c.wantStatus(late, issued)
		testkit.Advance(10 * time.Second)
		c.wantStatus(never, "Denied:NodeNotFound")
	})
}

func TestManualApproval(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		c.options.ManualApproval = true
		c.lead()
		beforeRestart := c.submit(c.draft(pki.Agent, "edge-1"))
		testkit.Advance(time.Second)
		wanted, unwanted := c.submit(c.draft(pki.Agent, "edge-1")), c.submit(c.draft(pki.Agent, "edge-2"))
		if _, err := c.CertificatesV1().CertificateSigningRequests().Get(c.ctx, beforeRestart, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("the superseded CSR is still there: %v", err)
		}
		wrong := c.draft(pki.Agent, "edge-1")
		asKubelet(wrong, "edge-2")
		c.wantStatus(c.submit(wrong), "Denied:OtherNode")

		testkit.Advance(time.Hour)
		c.lead()
		c.wantStatus(wanted, "")
		c.decide(wanted, certificatesv1.CertificateApproved)
		c.decide(unwanted, certificatesv1.CertificateDenied)
		c.wantStatus(wanted, "Approved:Kubectl Issued")
		c.wantStatus(unwanted, "Denied:Kubectl")
	})
}

func TestOneNodesFloodIsLimited(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		registry := prometheus.NewRegistry()
		c.options.MaxCSRsPerNode, c.options.Registerer = 3, registry
		c.lead()
		for range 3 {
			c.issue(c.draft(pki.Agent, "edge-1"))
		}
		for range 5 {
			c.wantStatus(c.submit(c.draft(pki.Agent, "edge-1")), "Denied:TooManyRequests")
			inAnothersName := c.draft(pki.Agent, "edge-2")
			asKubelet(inAnothersName, "edge-1")
			c.submit(inAnothersName)
		}
		c.issue(c.draft(pki.Agent, "edge-2"))
		testkit.Advance(21 * time.Second)
		c.issue(c.draft(pki.Agent, "edge-1"))

		testkit.Check(t, testutil.GatherAndCompare(registry, strings.NewReader(`
# HELP culvert_server_csrs_total Certificate requests answered, by outcome: Issued, or the reason for denial.
# TYPE culvert_server_csrs_total counter
culvert_server_csrs_total{outcome="Issued",role="agent"} 5
culvert_server_csrs_total{outcome="OtherNode",role="agent"} 5
culvert_server_csrs_total{outcome="TooManyRequests",role="agent"} 5
`), "culvert_server_csrs_total"))
		if lines := strings.Count(c.logs.String(), "TooManyRequests"); lines != 1 {
			t.Errorf("the limit was logged %d times, want once", lines)
		}
	})
}

func TestFailedWritesAreRetriedAndNotChargedAgain(t *testing.T) {
	withCluster(t, func(_ *testing.T, c *cluster) {
		c.options.MaxCSRsPerNode = 1
		until := time.Now().Add(10 * time.Second)
		c.PrependReactor("update", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
			return time.Now().Before(until), nil, syscall.ECONNREFUSED
		})
		c.lead()
		name := c.submit(c.draft(pki.Agent, "edge-1"))
		testkit.Advance(13 * time.Second)
		c.wantStatus(name, issued)
	})
}

func TestASecondTermOfTheSameAuthority(t *testing.T) {
	withCluster(t, func(_ *testing.T, c *cluster) {
		c.lead()
		c.resign()
		name := c.submit(c.draft(pki.Agent, "edge-1"))
		c.wantStatus(name, "")
		c.background(c.authority.Run)
		testkit.Advance(time.Second)
		c.wantStatus(name, issued)
	})
}

func TestBadOptionsNameTheirFlag(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		for flag, spoil := range map[string]func(*Options){
			"--certificate-lifetime":  func(o *Options) { o.Lifetime = 59 * time.Second },
			"--agent-service-account": func(o *Options) { o.AgentAccount = o.ServerAccount },
			"--ca-secret":             func(o *Options) { o.SecretName = "" },
			"--max-csrs-per-node":     func(o *Options) { o.MaxCSRsPerNode = 0 },
		} {
			options := c.options
			spoil(&options)
			_, err := New(options)
			testkit.WantError(t, err, flag)
		}
	})
}
