package check

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

const (
	// signingTime is how long a request may wait before that means anything.
	signingTime   = 15 * time.Second
	caWarningTime = 30 * 24 * time.Hour
)

// csr is the latest request of one agent or server.
type csr struct {
	name, role, node, requester string
	filed                       time.Time
	approved, issued            bool
	denial                      string
}

func (f *facts) gatherCertificates(ctx context.Context) error {
	info, err := f.client.ConfigMaps.In(f.culvert.Namespace).Get(ctx, install.InfoName)
	if err != nil {
		return err
	}
	if info != nil {
		f.info = info.Data
	}
	latest := map[string]csr{}
	for _, role := range []string{"server", "agent"} {
		err := f.client.CSRs.Each(ctx, metav1.ListOptions{FieldSelector: "spec.signerName=" + install.SignerPrefix + role}, func(object *certificatesv1.CertificateSigningRequest) {
			request := readCSR(role, object)
			holder := role + " " + request.node
			if other := latest[holder]; request.filed.After(other.filed) || request.filed.Equal(other.filed) && request.issued {
				latest[holder] = request
			}
		})
		if err != nil {
			return err
		}
	}
	for _, holder := range slices.Sorted(maps.Keys(latest)) {
		f.csrs = append(f.csrs, latest[holder])
	}
	return nil
}

func readCSR(role string, object *certificatesv1.CertificateSigningRequest) csr {
	request := csr{name: object.Name, role: role, requester: object.Spec.Username, filed: object.CreationTimestamp.Time, issued: len(object.Status.Certificate) > 0}
	if block, _ := pem.Decode(object.Spec.Request); block != nil {
		if content, err := x509.ParseCertificateRequest(block.Bytes); err == nil {
			request.node = strings.TrimPrefix(content.Subject.CommonName, "culvert:"+role+":")
		}
	}
	for _, condition := range object.Status.Conditions {
		if condition.Type == certificatesv1.CertificateApproved {
			request.approved = true
		} else {
			request.denial = condition.Reason + ": " + condition.Message
		}
	}
	return request
}

func (f *facts) diagnoseCertificates(d *diagnosis) string {
	expiry := f.diagnoseCA(d)
	for _, request := range f.csrs {
		if !request.issued && f.table.Node(request.node) != nil && (request.role == "server" || f.inScope(request.node)) {
			f.diagnoseCSR(d, request)
		}
	}
	return "the CA is good until " + expiry.Format(time.DateOnly) + ", and no request is waiting"
}

func (f *facts) diagnoseCA(d *diagnosis) (expiry time.Time) {
	const renew = "replace the CA as docs/certificates.md describes"
	for _, replica := range f.replicas {
		if replica.State.CAProblem != "" && !f.replicaIsStarting(replica) {
			d.fail("CAUnusable", "", "the leader cannot sign: "+replica.State.CAProblem, "mend the Secret that it names; see docs/certificates.md")
			return expiry
		}
	}
	roots, _ := cert.ParseCertsPEM([]byte(f.info["ca.crt"]))
	for _, root := range roots {
		if root.NotAfter.After(expiry) {
			expiry = root.NotAfter
		}
	}
	switch left := expiry.Sub(f.now); {
	case len(roots) == 0 && f.noServer:
		d.block("NoCA", "", "there is no CA until a server runs")
	case len(roots) == 0:
		d.fail("NoCA", "", "ConfigMap "+install.InfoName+" holds no CA, so agents trust no server", "the leader publishes it; see "+f.serverLogs())
	case left <= 0:
		d.fail("CAExpired", "", "the CA expired on "+expiry.Format(time.DateOnly), renew)
	case left < caWarningTime && f.culvert.Flags.Bool("own-ca", false):
		d.warn("CAExpiring", "", "your CA expires on "+expiry.Format(time.DateOnly), renew)
	}
	return expiry
}

func (f *facts) diagnoseCSR(d *diagnosis, request csr) {
	record, working := d.fail, f.links[request.node].Linked || !f.isEdge(request.node)
	if replica := f.replicaOn(request.node); request.role == "server" {
		record, working = d.failHost, replica == nil || install.Ready(replica.Pod)
	}
	subject := fmt.Sprintf("the %s's CSR %s, filed by %s,", request.role, request.name, request.requester)
	switch {
	case request.denial != "":
		// Anyone can get a request denied in another's name.
		if !working {
			record("CSRDenied", request.node, subject+" was denied: "+request.denial, "mend that cause; the "+request.role+" asks again by itself")
		}
	case f.needsPerson(request):
		record("CSRPending", request.node, subject+" is pending, and the chart's certificates.approval is manual",
			terminal.Command("kubectl", "certificate", "approve", "csr/"+request.name))
	case f.within(signingTime, request.filed):
	case d.hasCause[""]:
		d.block("CSRPending", request.node, subject+" waits for a server")
	case f.within(install.StartTime, f.lastServerStart()):
		d.wait(request.node, subject+" waits for a leader")
	default:
		record("CSRPending", request.node, subject+" is pending, and no server has answered it", "see "+f.serverLogs())
	}
}

// needsPerson is true of a request that was denied, or waits to be approved by hand.
func (f *facts) needsPerson(request csr) bool {
	return !request.issued && (request.denial != "" || !request.approved && f.culvert.Flags.Value("approval") == "manual")
}

func (f *facts) serverLogs() string {
	return f.kubectl("logs", "-l", "app.kubernetes.io/component=server")
}
