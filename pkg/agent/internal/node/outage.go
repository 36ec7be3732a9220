package node

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/kube"
	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/linkclient"
	"culvert.dev/culvert/pkg/internal/protocol"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/internal/throttle"
)

const (
	// quietTime is how long an outage goes unreported. It outlasts a server's restart.
	quietTime = 10 * time.Second
	// refreshAfter is when an Event is written again. By default the apiserver drops it after an hour.
	refreshAfter = 30 * time.Minute
	writeTimeout = 10 * time.Second
	maxMessage   = 1024
)

// OutageReporter tells the cluster why the agent has no link, in an Event on its
// Node. Without a link, nobody can fetch the agent's log.
//
// A short outage causes no write, and a long one few.
type OutageReporter struct {
	events eventWriter
	node   string
	cause  latest.Value[error] // nil while linked
	spread latest.Value[time.Duration]
}

type eventWriter interface {
	Update(context.Context, *corev1.Event, metav1.UpdateOptions) (*corev1.Event, error)
}

// NewOutageReporter returns a reporter that does nothing until it runs.
func NewOutageReporter(client *kube.Client, node string) *OutageReporter {
	return &OutageReporter{events: client.Events(metav1.NamespaceDefault), node: node}
}

// Greeted notes that the agent is linked.
func (r *OutageReporter) Greeted(greeting protocol.Greeting) {
	r.spread.Set(greeting.Spread)
	r.cause.Set(nil)
}

// Failed notes why an attempt to link failed.
func (r *OutageReporter) Failed(cause error) { r.cause.Set(cause) }

// Run reports outages until ctx ends.
func (r *OutageReporter) Run(ctx context.Context, _ *linkclient.Client) {
	for ctx.Err() == nil {
		cause, changed := r.cause.Watch()
		if cause != nil {
			r.duringOutage(ctx)
			continue
		}
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
}

// duringOutage reports each new cause, after a pause that doubles with each try.
func (r *OutageReporter) duringOutage(ctx context.Context) {
	// A fleet that has lost its servers must not all write at once.
	due := time.Now().Add(quietTime + rand.N(quietTime/2+16*r.spread.Get()))
	pause := quietTime
	var reported string
	var stale time.Time
	for {
		cause, changed := r.cause.Watch()
		if cause == nil {
			return
		}
		gist, next := throttle.Gist(cause.Error()), due
		if gist == reported {
			next = stale
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
			continue
		case <-time.After(time.Until(next)):
		}
		if err := r.write(ctx, cause); err != nil {
			reported = ""
			klog.FromContext(ctx).V(2).Info("Could not report why there is no link", "cause", err)
		} else {
			reported, stale = gist, time.Now().Add(refreshAfter+rand.N(refreshAfter/2))
		}
		pause = min(2*pause, refreshAfter)
		due = time.Now().Add(pause)
	}
}

func (r *OutageReporter) write(ctx context.Context, cause error) error {
	reason := statusapi.CannotLink
	if failure, ok := errors.AsType[*net.OpError](cause); ok && failure.Op == "dial" {
		reason = statusapi.CannotDial
	}
	message, now := cause.Error(), metav1.Now()
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	// An update makes the Event if there is none.
	_, err := r.events.Update(ctx, &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Name: statusapi.OutageEventName(r.node)},
		// With the name as UID, as the kubelet has it, "kubectl describe node" finds the Event.
		InvolvedObject: corev1.ObjectReference{Kind: "Node", Name: r.node, UID: types.UID(r.node)},
		Source:         corev1.EventSource{Component: statusapi.AgentSource, Host: r.node},
		Type:           corev1.EventTypeWarning,
		Reason:         reason,
		Message:        strings.ToValidUTF8(message[:min(len(message), maxMessage)], ""),
		FirstTimestamp: now,
		LastTimestamp:  now,
		Count:          1,
	}, metav1.UpdateOptions{})
	return err
}
