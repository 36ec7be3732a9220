package authority

import (
	"crypto/x509"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/test/testkit"
)

// fleet is a real server Holder and a real agent Holder. The agent hears of
// each new bundle late.
type fleet struct {
	*cluster
	server, agent *pki.Holder
	bundles       []*pki.Trust
}

func (c *cluster) startFleet(agentLagSeconds int) *fleet {
	start := func(role pki.Role, node string) *pki.Holder {
		holder, err := pki.NewHolder(c.ctx, pki.HolderOptions{Client: c.CertificatesV1().CertificateSigningRequests(), Role: role, Name: node})
		testkit.Check(c.t, err)
		holder.SetTrust(c.trust())
		c.background(holder.Run)
		return holder
	}
	f := &fleet{c, start(pki.Server, "cloud-1"), start(pki.Agent, "edge-1"), slices.Repeat([]*pki.Trust{c.trust()}, agentLagSeconds)}
	testkit.Advance(time.Second)
	return f
}

// tick lets a second pass.
func (f *fleet) tick() {
	f.bundles = append(f.bundles, f.trust())
	f.server.SetTrust(f.trust())
	f.agent.SetTrust(f.bundles[0])
	f.bundles = f.bundles[1:]
	testkit.Advance(time.Second)
}

// wantMutualTrust makes both checks of a handshake.
func (f *fleet) wantMutualTrust() {
	f.t.Helper()
	testkit.Check(f.t, f.server.Waiting())
	testkit.Check(f.t, f.agent.Waiting())
	testkit.Check(f.t, f.server.Trust().Verify([]*x509.Certificate{f.agent.Current().Leaf}, pki.Agent))
	testkit.Check(f.t, f.agent.Trust().Verify([]*x509.Certificate{f.server.Current().Leaf}, pki.Server))
}

// checkEachSecond checks each second that a handshake would work, and that no
// certificate which an open link may depend on loses its CA before it expires.
func (f *fleet) checkEachSecond(seconds int, each func(second int)) {
	f.t.Helper()
	inUse := map[*x509.Certificate]pki.Role{}
	for second := range seconds {
		inUse[f.server.Current().Leaf], inUse[f.agent.Current().Leaf] = pki.Server, pki.Agent
		f.tick()
		f.wantMutualTrust()
		for leaf, role := range inUse {
			if time.Now().Before(leaf.NotAfter) {
				testkit.Check(f.t, f.trust().Verify([]*x509.Certificate{leaf}, role))
			}
		}
		each(second)
	}
}

func (c *cluster) wantOnlyRootOtherThan(old *x509.Certificate) {
	c.t.Helper()
	if roots := c.trust().Roots(); len(roots) != 1 || roots[0].Equal(old) {
		c.t.Fatalf("the bundle has %d CAs, the first being %s; want one that is not %s", len(roots), roots[0].Subject, old.Subject)
	}
}

func (c *cluster) requestRotation(value string) {
	c.editSecret(func(s *corev1.Secret) { s.Annotations[rotateAnnotation] = value })
}

func (c *cluster) wantStage(want string) {
	c.t.Helper()
	if got := c.secret().Annotations[stageAnnotation]; got != want {
		c.t.Fatalf("the stage is %q, want %q", got, want)
	}
}

func TestRotationBreaksNoHandshake(t *testing.T) {
	for name, leaderChanges := range map[string]bool{"one leader": false, "a new leader every 14 s": true} {
		t.Run(name, func(t *testing.T) {
			withCluster(t, func(t *testing.T, c *cluster) {
				c.lead()
				f, old := c.startFleet(10), c.trust().Roots()[0]
				c.requestRotation("first")
				var stages []string
				f.checkEachSecond(110, func(second int) {
					stages = append(stages, c.secret().Annotations[stageAnnotation])
					if leaderChanges && second%13 == 0 {
						c.lead()
					}
				})
				if got, want := slices.Compact(stages), []string{"introducing", "retiring", "steady"}; !slices.Equal(got, want) {
					t.Errorf("went through %q, want %q", got, want)
				}
				c.wantOnlyRootOtherThan(old)
				if keys := len(c.secret().Data); keys != 2 {
					t.Errorf("the Secret is left with %d keys, want 2", keys)
				}
			})
		})
	}
}

func TestDemandDuringARotationFollowsIt(t *testing.T) {
	withCluster(t, func(_ *testing.T, c *cluster) {
		c.lead()
		c.requestRotation("first")
		testkit.Advance(40 * time.Second)
		c.requestRotation("second")
		c.wantStage("retiring")
		testkit.Advance(60 * time.Second)
		c.wantStage("introducing")
		testkit.Advance(100 * time.Second)
		c.wantStage("steady")
	})
}

func TestStageIsTimedFromItsPublication(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		var broken atomic.Bool
		c.PrependReactor("patch", "configmaps", func(clienttesting.Action) (bool, runtime.Object, error) {
			return broken.Load(), nil, syscall.ECONNREFUSED
		})
		c.lead()
		broken.Store(true)
		c.requestRotation("now")
		testkit.Advance(5 * time.Minute)
		testkit.WantError(t, c.authority.Problem(), "publish the trust bundle")
		broken.Store(false)
		testkit.Advance(28 * time.Second)
		c.wantStage("introducing")
		testkit.Advance(6 * time.Second)
		c.wantStage("retiring")
		testkit.Check(t, c.authority.Problem())
	})
}

func TestRotatesByItselfBeforeExpiry(t *testing.T) {
	withCluster(t, func(_ *testing.T, c *cluster) {
		c.lead()
		old := c.trust().Roots()[0]
		c.resign()
		testkit.Advance(8*year - 24*time.Hour)
		c.lead()
		c.wantStage("steady")
		c.resign()
		testkit.Advance(19*time.Hour + 10*time.Minute) // Two minutes before four fifths of its validity.

		c.lead()
		c.wantStage("steady")
		c.startFleet(5).checkEachSecond(240, func(int) {})
		c.wantOnlyRootOtherThan(old)
	})
}

func TestCAThatExpiredWhileTheClusterWasOffIsReplaced(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		c.lead()
		c.resign()
		testkit.Advance(11 * year)
		c.lead()
		testkit.Check(t, c.trust().Verify(c.issue(c.draft(pki.Agent, "edge-1")), pki.Agent))
	})
}
