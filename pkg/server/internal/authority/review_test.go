package authority

import (
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509/pkix"
	"encoding/asn1"
	"net"
	"net/url"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/test/testkit"
)

func asKubelet(d *draft, node string) {
	d.Spec.Username, d.Spec.Groups, d.Spec.Extra = "system:node:"+node, []string{"system:nodes"}, nil
}

func TestWrongRequestsAreDenied(t *testing.T) {
	shortRSA, err := rsa.GenerateKey(rand.Reader, 1024)
	testkit.Check(t, err)
	extension := func(last int, value ...byte) func(*draft) {
		return func(d *draft) {
			d.content.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, last}, Value: value}}
		}
	}
	cases := map[string]struct {
		role   pki.Role
		spoil  func(*draft)
		reason string
	}{
		"another node's name":           {pki.Agent, func(d *draft) { d.content.Subject = pki.Agent.Subject("edge-2") }, "OtherNode"},
		"a kubelet, for another node":   {pki.Agent, func(d *draft) { asKubelet(d, "edge-2") }, "OtherNode"},
		"a server, for another node":    {pki.Server, func(d *draft) { d.content.Subject = pki.Server.Subject("cloud-1") }, "OtherNode"},
		"an agent, as a server":         {pki.Server, func(d *draft) { fromPod(d.csr, "culvert-agent", "edge-1") }, "WrongRequester"},
		"a kubelet, as a server":        {pki.Server, func(d *draft) { asKubelet(d, "edge-1") }, "WrongRequester"},
		"a server, as an agent":         {pki.Agent, func(d *draft) { fromPod(d.csr, "culvert-server", "edge-1") }, "WrongRequester"},
		"another service account":       {pki.Agent, func(d *draft) { fromPod(d.csr, "default", "edge-1") }, "WrongRequester"},
		"another namespace":             {pki.Agent, func(d *draft) { d.Spec.Username = "system:serviceaccount:default:culvert-agent" }, "WrongRequester"},
		"an administrator":              {pki.Agent, func(d *draft) { d.Spec.Username, d.Spec.Groups = "admin", []string{"system:masters"} }, "WrongRequester"},
		"a node's name, not its group":  {pki.Agent, func(d *draft) { asKubelet(d, "edge-1"); d.Spec.Groups = nil }, "WrongRequester"},
		"a token bound to nothing":      {pki.Agent, func(d *draft) { d.Spec.Extra = nil }, "NotBoundToPod"},
		"a token bound to a Node":       {pki.Server, func(d *draft) { delete(d.Spec.Extra, extraPodName) }, "NotBoundToPod"},
		"a token whose pod is gone":     {pki.Agent, func(d *draft) { delete(d.Spec.Extra, extraNodeName) }, "NotBoundToPod"},
		"a revoked node":                {pki.Agent, func(d *draft) { asKubelet(d, "stolen"); d.content.Subject = pki.Agent.Subject("stolen") }, "NodeRevoked"},
		"the server's subject":          {pki.Agent, func(d *draft) { d.content.Subject = pki.Server.Subject("edge-1") }, "WrongSubject"},
		"an extra group":                {pki.Agent, func(d *draft) { d.content.Subject.Organization = []string{"culvert:agents", "system:masters"} }, "WrongSubject"},
		"a Node UID of its own choice":  {pki.Agent, func(d *draft) { d.content.Subject.SerialNumber = "uid" }, "WrongSubject"},
		"the server's DNS name":         {pki.Agent, func(d *draft) { d.content.DNSNames = []string{pki.ServerName} }, "WrongNames"},
		"a second DNS name":             {pki.Server, func(d *draft) { d.content.DNSNames = []string{pki.ServerName, "kubernetes"} }, "WrongNames"},
		"an IP address":                 {pki.Agent, func(d *draft) { d.content.IPAddresses = []net.IP{{192, 0, 2, 1}} }, "WrongNames"},
		"a mail address":                {pki.Agent, func(d *draft) { d.content.EmailAddresses = []string{"a@example.com"} }, "WrongNames"},
		"a URI":                         {pki.Agent, func(d *draft) { d.content.URIs = []*url.URL{{Scheme: "spiffe", Host: "example.com"}} }, "WrongNames"},
		"the server's usages":           {pki.Agent, func(d *draft) { d.Spec.Usages = pki.Server.Usages() }, "WrongUsages"},
		"the usage of signing":          {pki.Agent, func(d *draft) { d.Spec.Usages = append(d.Spec.Usages, certificatesv1.UsageCertSign) }, "WrongUsages"},
		"a CA flag":                     {pki.Agent, extension(19, 0x30, 3, 1, 1, 0xff), "CARequested"},
		"a usage in an extension":       {pki.Agent, extension(15, 3, 2, 2, 4), "ExtraExtensions"},
		"a small curve":                 {pki.Agent, func(d *draft) { d.key = newKey(t, elliptic.P224()) }, "WeakKey"},
		"a short RSA key":               {pki.Agent, func(d *draft) { d.key = shortRSA }, "WeakKey"},
		"no PEM":                        {pki.Agent, func(d *draft) { d.Spec.Request = []byte("junk") }, "MalformedRequest"},
		"no DER":                        {pki.Agent, func(d *draft) { d.Spec.Request = requestPEM([]byte("junk")) }, "MalformedRequest"},
		"a signature that is not right": {pki.Agent, func(d *draft) { der := d.encode(t); der[len(der)-1]++; d.Spec.Request = requestPEM(der) }, "MalformedRequest"},
	}
	for name, wrong := range cases {
		t.Run(name, func(t *testing.T) {
			withCluster(t, func(_ *testing.T, c *cluster) {
				spoiled := func() *draft {
					d := c.draft(wrong.role, "edge-1")
					wrong.spoil(d)
					return d
				}
				approvedByPerson := c.submit(spoiled())
				c.decide(approvedByPerson, certificatesv1.CertificateApproved)
				c.lead()
				c.wantStatus(approvedByPerson, "Approved:Kubectl Failed:"+wrong.reason)
				c.wantStatus(c.submit(spoiled()), "Denied:"+wrong.reason)
			})
		})
	}
}

func TestTokenWithoutANodeNameIsTracedToItsPod(t *testing.T) {
	for name, variant := range map[string]struct {
		edit func(*corev1.Pod)
		want string
	}{
		"the pod":            {func(*corev1.Pod) {}, issued},
		"on another node":    {func(p *corev1.Pod) { p.Spec.NodeName = "edge-2" }, "Denied:OtherNode"},
		"unscheduled":        {func(p *corev1.Pod) { p.Spec.NodeName = "" }, "Denied:NotBoundToPod"},
		"a namesake":         {func(p *corev1.Pod) { p.UID = "later" }, "Denied:NotBoundToPod"},
		"of another account": {func(p *corev1.Pod) { p.Spec.ServiceAccountName = "default" }, "Denied:NotBoundToPod"},
		"a mirror pod":       {func(p *corev1.Pod) { p.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "x"} }, "Denied:NotBoundToPod"},
	} {
		t.Run(name, func(t *testing.T) {
			withCluster(t, func(t *testing.T, c *cluster) {
				pod := &corev1.Pod{
					ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "pod", UID: "pod-uid"},
					Spec:       corev1.PodSpec{NodeName: "edge-1", ServiceAccountName: "culvert-agent"},
				}
				variant.edit(pod)
				testkit.Check(t, c.Tracker().Add(pod))
				c.lead()
				d := c.draft(pki.Agent, "edge-1")
				delete(d.Spec.Extra, extraNodeName)
				c.wantStatus(c.submit(d), variant.want)
			})
		})
	}
}
