package install

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/plugin/internal/apiclient"
)

const (
	pageTimeout = 10 * time.Second
	maxPage     = 64 << 20
	askAtOnce   = 8
)

// Replica is one of the server's pods, and what it answered.
type Replica struct {
	Pod *corev1.Pod
	// Err is why it gave no answer.
	Err         error
	State       statusapi.Replica
	Links       []statusapi.Link
	MemberLinks []statusapi.MemberLink
}

// Node names the replica's host.
func (r *Replica) Node() string { return nodeOf(r.Pod) }

// Pages says which of each replica's status pages to read.
type Pages int

// The pages, which may be combined.
const (
	// StatePage has the replica look at its host, so it is not for polling.
	StatePage Pages = 1 << iota
	LinksPage
	// MemberLinksPage is missing from older releases.
	MemberLinksPage
)

// Replicas asks each host's server, unless that is stopping or replaced.
func (i *Installation) Replicas(ctx context.Context, pages Pages) ([]*Replica, error) {
	pods, err := ServerPods(ctx, i.client, i.Namespace)
	if err != nil {
		return nil, err
	}
	i.renewToken(ctx)
	var replicas []*Replica
	var asking errgroup.Group
	asking.SetLimit(askAtOnce)
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil || i.replaced(pod) })
	onHost := byNode(pods)
	for _, pod := range pods {
		if i.OnHosts && pod != servingPod(onHost[nodeOf(pod)]) { // One process answers for both.
			continue
		}
		replica := &Replica{Pod: pod}
		replicas = append(replicas, replica)
		asking.Go(func() error {
			if !Running(pod) {
				replica.Err = errors.New("it is not running")
			}
			if replica.Err == nil && pages&StatePage != 0 {
				replica.State, replica.Err = readPage[statusapi.Replica](ctx, i, pod, "replica")
			}
			if replica.Err == nil && pages&LinksPage != 0 {
				replica.Links, replica.Err = readPage[[]statusapi.Link](ctx, i, pod, "links")
			}
			if replica.Err == nil && pages&MemberLinksPage != 0 {
				replica.MemberLinks, replica.Err = readPage[[]statusapi.MemberLink](ctx, i, pod, "member-links")
			}
			return nil
		})
	}
	return replicas, errors.Join(asking.Wait(), ctx.Err())
}

// replaced is true of a Deployment's pod that has ended, since one that was
// evicted, or whose node was shut down, stays listed beside its successor.
func (i *Installation) replaced(pod *corev1.Pod) bool {
	return !i.OnHosts && (pod.Status.Phase == corev1.PodFailed || pod.Status.Phase == corev1.PodSucceeded)
}

// renewToken may leave none: a replica on the apiserver's own host asks for no token.
func (i *Installation) renewToken(ctx context.Context) {
	if time.Since(i.tokenTime) > apiclient.TokenLife/2 {
		i.token, i.tokenErr = i.client.Token(ctx, i.Namespace, StatusAccount)
		i.tokenTime = time.Now()
	}
}

// readPage goes by the apiserver's proxy, which needs no kubelet. Where a firewall,
// allowedSources or the lack of a token keeps that out, a port-forward gets in.
func readPage[T any](ctx context.Context, i *Installation, pod *corev1.Pod, path string) (page T, err error) {
	port := ContainerFlags(&pod.Spec, "server").Port("metrics-port", statusapi.DefaultMetricsPort)
	limited, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	body, err := i.client.Pods.In(pod.Namespace).Proxy(limited, fmt.Sprint(pod.Name, ":", port), path, http.Header{statusapi.TokenHeader: {i.token}})
	if apierrors.IsForbidden(err) && !apiclient.Denied(err) {
		err = cmp.Or(i.tokenErr, err)
	}
	if err != nil {
		var second error
		if body, second = i.readForwarded(ctx, pod, port, path); second != nil {
			return page, err
		}
	}
	err = json.Unmarshal(body, &page)
	return page, err
}

func (i *Installation) readForwarded(ctx context.Context, pod *corev1.Pod, port uint16, path string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	forward, err := i.client.Forward(ctx, pod)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, forward.Close)
	conn, err := forward.Open(port)
	if err != nil {
		return nil, err
	}
	if _, err := fmt.Fprintf(conn, "GET /%s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n", path); err != nil {
		return nil, err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		return nil, errors.New(response.Status)
	}
	return io.ReadAll(io.LimitReader(response.Body, maxPage))
}

// Unanswered returns an error for each replica that gave no answer.
func Unanswered(replicas []*Replica) (problems []error) {
	for _, replica := range replicas {
		if replica.Err != nil {
			problems = append(problems, fmt.Errorf("the server on %s gave no answer: %w", replica.Node(), replica.Err))
		}
	}
	return problems
}

// MergeLinks combines what the replicas say of each edge node. It returns nil if none answered.
func MergeLinks(replicas []*Replica) map[string]statusapi.Link {
	var merged map[string]statusapi.Link
	for _, replica := range replicas {
		if replica.Err == nil && merged == nil {
			merged = make(map[string]statusapi.Link, len(replica.Links))
		}
		for _, link := range replica.Links {
			sum := merged[link.Node]
			sum.Node = link.Node
			// Prefer the replica that holds the link, which alone knows the figures.
			if link.Linked && (!sum.Linked || link.Replica == replica.Node()) {
				sum.Linked, sum.Replica, sum.RoundTripMillis, sum.Streams = true, link.Replica, link.RoundTripMillis, link.Streams
				sum.Via, sum.PathMTU, sum.Congestion = link.Via, link.PathMTU, link.Congestion
			}
			addHistory(&sum.History, link.History)
			merged[link.Node] = sum
		}
	}
	return merged
}

func addHistory(sum *statusapi.History, more statusapi.History) {
	sum.Handshakes += more.Handshakes
	sum.WaitingStreams += more.WaitingStreams
	sum.BytesToNode += more.BytesToNode
	sum.BytesFromNode += more.BytesFromNode
	if more.LastHandshake.After(sum.LastHandshake) {
		sum.LastHandshake, sum.AgentVersion, sum.CertificateExpiry = more.LastHandshake, more.AgentVersion, more.CertificateExpiry
	}
	if more.LastLoss.After(sum.LastLoss) {
		sum.LastLoss, sum.LastReason = more.LastLoss, more.LastReason
	}
}
