// Package authority is Culvert's certificate authority. On the leading server
// it runs two controllers: caController maintains the CA Secret and publishes the
// trust bundle, and csrController approves, denies and signs CSRs.
//
// A certificate names the node of whoever asked for it, and no approval changes
// that. All state is in the API, so a new leader carries on where the last one
// stopped. A Secret that Culvert did not make, or cannot read, is never written.
package authority

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
)

const (
	minLifetime = time.Minute
	maxLifetime = 10 * year
	year        = 365 * 24 * time.Hour

	callTimeout  = 15 * time.Second
	fieldManager = "culvert-authority"
)

// Options configure an Authority.
type Options struct {
	// Client makes two writes for each certificate, so its rate limit sets how
	// fast a fleet can enrol.
	Client kubernetes.Interface

	Namespace, SecretName       string
	AgentAccount, ServerAccount string // Names of ServiceAccounts in Namespace.
	Lifetime                    time.Duration

	// ManualApproval leaves valid requests for a person to approve.
	ManualApproval bool
	// OwnCA waits for the user's Secret where a CA would otherwise be made.
	OwnCA bool
	// Revoked is true of a node that gets no certificate.
	Revoked func(node string) bool
	// MaxCSRsPerNode is how many requests a node may make in a minute, which may all come at once.
	MaxCSRsPerNode int

	// NodeUID looks in a cache, which may lag.
	NodeUID func(name string) (uid string, ok bool)
	// MemberUID is the same for MemberClusters. It is nil unless members are on.
	MemberUID func(name string) (uid string, ok bool)
	// Registerer may be nil.
	Registerer prometheus.Registerer
}

func (o *Options) validate() error {
	for _, name := range []struct{ flag, value string }{
		{"--namespace", o.Namespace}, {"--ca-secret", o.SecretName},
		{"--agent-service-account", o.AgentAccount}, {"--server-service-account", o.ServerAccount},
	} {
		if faults := validation.IsDNS1123Subdomain(name.value); len(faults) > 0 {
			return fmt.Errorf("%s: %q is not an object's name: %s", name.flag, name.value, strings.Join(faults, "; "))
		}
	}
	switch {
	case o.AgentAccount == o.ServerAccount:
		return errors.New("--agent-service-account: must differ from the server's, or any edge node could get a server certificate")
	case o.Lifetime < minLifetime || o.Lifetime > maxLifetime:
		return fmt.Errorf("--certificate-lifetime: %s is not between %s and %s", o.Lifetime, minLifetime, maxLifetime)
	case o.MaxCSRsPerNode < 1:
		return fmt.Errorf("--max-csrs-per-node: %d is less than 1", o.MaxCSRsPerNode)
	}
	return nil
}

// Authority issues certificates while it runs.
type Authority struct {
	options Options
	metrics *metrics
	problem atomic.Pointer[error]
}

// New checks the options and registers the metrics. It calls no API.
func New(options Options) (*Authority, error) {
	if err := options.validate(); err != nil {
		return nil, err
	}
	metrics, err := newMetrics(options.Registerer)
	if err != nil {
		return nil, err
	}
	return &Authority{options: options, metrics: metrics}, nil
}

// Run serves one term as leader, and returns once ctx has ended and its
// goroutines have. It may be called again after that.
func (a *Authority) Run(ctx context.Context) {
	csrs := newCSRController(&a.options, a.metrics)
	cas := &caController{Options: &a.options, metrics: a.metrics, setSigner: csrs.setSigner, report: a.setProblem}

	var running sync.WaitGroup
	running.Go(func() { cas.run(ctx) })
	running.Go(func() { csrs.run(ctx) })
	running.Wait()

	a.setProblem(nil)
	a.metrics.endTerm()
}

// Problem says what is wrong with the CA or its publication, and what to do. It
// is nil when all is well, and while the Authority does not run.
func (a *Authority) Problem() error {
	if problem := a.problem.Load(); problem != nil {
		return *problem
	}
	return nil
}

func (a *Authority) setProblem(problem error) {
	a.problem.Store(&problem)
	if problem != nil {
		a.metrics.problem.Set(1)
	} else {
		a.metrics.problem.Set(0)
	}
}
