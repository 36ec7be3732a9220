package authority

import (
	"testing"
	"time"

	"k8s.io/client-go/util/cert"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/test/testkit"
)

func TestMembersGetOnlyWhatAServerFiledForThem(t *testing.T) {
	withCluster(t, func(t *testing.T, c *cluster) {
		c.options.MemberUID = func(name string) (string, bool) { return "uid-of-member", name == "edge-1" }
		c.options.Revoked = func(node string) bool { return node == "edge-1" } // The node, which is not the member.
		c.lead()
		filed := func(subject, member, uid string) *draft {
			d := c.draft(pki.Member, subject)
			fromPod(d.csr, "culvert-server", "cloud-1")
			d.Annotations = map[string]string{pki.MemberAnnotation: member, pki.MemberUIDAnnotation: uid}
			return d
		}

		name := c.submit(filed("edge-1", "edge-1", "uid-of-member"))
		c.wantStatus(name, "Approved:KnownMember Issued")
		chain, err := cert.ParseCertsPEM(c.csr(name).Status.Certificate)
		testkit.Check(t, err)
		testkit.Check(t, c.trust().Verify(chain, pki.Member))
		testkit.WantError(t, c.trust().Verify(chain, pki.Agent), "has the role member")
		if identity, _ := pki.IdentityOf(chain[0]); identity.Name != "edge-1" || identity.NodeUID != "uid-of-member" {
			t.Errorf("issued %+v", identity)
		}

		c.wantStatus(c.submit(filed("another", "edge-1", "uid-of-member")), "Denied:WrongSubject")
		asNode := filed("edge-1", "edge-1", "uid-of-member")
		asNode.content.Subject = pki.Agent.Subject("edge-1")
		c.wantStatus(c.submit(asNode), "Denied:WrongSubject")
		byAgent := filed("edge-1", "edge-1", "uid-of-member")
		fromPod(byAgent.csr, "culvert-agent", "edge-1")
		c.wantStatus(c.submit(byAgent), "Denied:WrongRequester")
		late := c.submit(filed("edge-1", "edge-1", "uid-of-a-removed-one"))
		testkit.Advance(time.Minute)
		c.wantStatus(late, "Denied:MemberNotFound")
	})
}
