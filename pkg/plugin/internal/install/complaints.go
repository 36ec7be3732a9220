package install

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/overview"
	"culvert.dev/culvert/pkg/plugin/internal/api"
)

// Complaint is an agent's own word on why it has no link.
type Complaint struct {
	Reason, Message string
	Time            time.Time
}

// Complaints returns each node's complaint, unless its agent has linked since.
func (i *Installation) Complaints(ctx context.Context, links map[string]overview.Link) (map[string]Complaint, error) {
	complaints := map[string]Complaint{}
	err := i.client.Events(metav1.NamespaceDefault).Each(ctx, api.Selection{Fields: "source=" + overview.AgentSource}, func(event *corev1.Event) {
		node, written := event.InvolvedObject.Name, writeTime(event)
		if event.Name == overview.ComplaintName(node) && written.After(links[node].LastHandshake) {
			complaints[node] = Complaint{event.Reason, event.Message, written}
		}
	})
	return complaints, err
}

// writeTime prefers the apiserver's clock, since the agent's may be the very fault.
func writeTime(event *corev1.Event) (latest time.Time) {
	for _, fields := range event.ManagedFields {
		if fields.Time != nil && fields.Time.After(latest) {
			latest = fields.Time.Time
		}
	}
	if latest.IsZero() {
		return event.LastTimestamp.Time
	}
	return latest
}
