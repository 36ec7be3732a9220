package leader

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/nodeapi"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/internal/throttle"
	"culvert.dev/culvert/pkg/server/internal/cluster"
)

const (
	// lastingLoss outlasts a restart of either side. With the 20 s that a silent
	// link takes to be noticed, the condition still turns false within a minute.
	lastingLoss = 20 * time.Second
	lastingLink = 3 * time.Second
	// A loss that a new leader finds, or that many nodes share, is probably a server's
	// doing. Its agents have to sit out their back-off, and then take turns.
	lastingFoundLoss = 45 * time.Second
	lastingMassLoss  = 90 * time.Second
	massLoss         = 100
	// conditionsPerPass bounds the writes of a second, however many nodes change.
	conditionsPerPass = 20
)

// The reasons of the condition.
const (
	reasonLinked  = "Linked"
	reasonLost    = "LinkLost"
	reasonNever   = "NeverLinked"
	reasonRevoked = "Revoked"
)

// Conditions keeps the condition CulvertConnected on edge nodes, and off others.
type Conditions struct {
	Nodes corev1client.NodeInterface
	View  func() *cluster.View
	// Stored returns the condition that a Node has now.
	Stored func(node string) cluster.Condition
	Linked func(node string) bool
	// LinksReady says why this replica cannot know of every link.
	LinksReady func() error
	Revoked    func(node string) bool
}

// change is a condition that a node should have and lacks, and since when.
type change struct {
	node   string
	wanted cluster.Condition
	since  time.Time
	// hold is how long it must last to be written.
	hold time.Duration
}

// Run is the duty.
func (c *Conditions) Run(ctx context.Context) {
	repeats := throttle.New(time.Minute, 1)
	var pending map[string]change
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		pending = c.changes(pending)
		for _, due := range lasting(pending) {
			// If the write fails, or is slow to be seen, the change must last anew.
			delete(pending, due.node)
			if err := c.write(ctx, due); err != nil && !apierrors.IsNotFound(err) {
				if ctx.Err() == nil && repeats.Allow("") {
					klog.FromContext(ctx).Error(err, "Cannot write a Node's condition; will keep trying", "node", due.node)
				}
				return
			}
		}
	}, lookAgain)
}

// changes compares every node with its condition. A change that was pending before
// keeps its age. before is nil on the first look.
func (c *Conditions) changes(before map[string]change) map[string]change {
	view := c.View()
	if view == nil || c.LinksReady() != nil {
		return nil
	}
	pending, losses := map[string]change{}, 0
	for node := range view.Table.Nodes() {
		stored := c.Stored(node.Name)
		wanted := c.wanted(node, stored)
		switch earlier, ok := before[node.Name]; {
		case wanted == stored:
			continue
		case ok && earlier.wanted == wanted:
			pending[node.Name] = earlier
		case !isLoss(wanted):
			pending[node.Name] = change{node.Name, wanted, time.Now(), lastingLink}
		case before == nil:
			pending[node.Name] = change{node.Name, wanted, time.Now(), lastingFoundLoss}
		default:
			pending[node.Name] = change{node.Name, wanted, time.Now(), lastingLoss}
		}
		if isLoss(wanted) {
			losses++
		}
	}
	for name, each := range pending {
		if losses >= massLoss && isLoss(each.wanted) {
			each.hold = lastingMassLoss
			pending[name] = each
		}
	}
	return pending
}

// isLoss is true of a condition that may pass by itself.
func isLoss(c cluster.Condition) bool {
	return c.Status == corev1.ConditionFalse && c.Reason != reasonRevoked
}

func (c *Conditions) wanted(node *route.Node, stored cluster.Condition) cluster.Condition {
	switch {
	case !node.Edge:
		return cluster.Condition{}
	case c.Linked(node.Name):
		return cluster.Condition{Status: corev1.ConditionTrue, Reason: reasonLinked}
	case c.Revoked(node.Name):
		return cluster.Condition{Status: corev1.ConditionFalse, Reason: reasonRevoked}
	case stored.Reason == "" || stored.Reason == reasonNever:
		return cluster.Condition{Status: corev1.ConditionFalse, Reason: reasonNever}
	}
	return cluster.Condition{Status: corev1.ConditionFalse, Reason: reasonLost}
}

// lasting returns as many of the changes that have lasted as one pass may write.
func lasting(pending map[string]change) []change {
	var due []change
	for _, each := range pending {
		if time.Since(each.since) >= each.hold {
			due = append(due, each)
		}
	}
	// Good news first: a node that has returned does not wait behind a fleet that has left.
	slices.SortFunc(due, func(a, b change) int { return cmp.Or(cmp.Compare(a.hold, b.hold), a.since.Compare(b.since)) })
	return due[:min(len(due), conditionsPerPass)]
}

func (c *Conditions) write(ctx context.Context, due change) error {
	patch, err := due.patch()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	_, err = c.Nodes.PatchStatus(ctx, due.node, patch)
	return err
}

// patch is a strategic merge patch, which leaves the other conditions alone.
func (c change) patch() ([]byte, error) {
	advice := `; run "kubectl culvert check ` + c.node + `"`
	var message string
	switch c.wanted.Reason {
	case reasonLinked:
		message = "the node's agent is linked to a Culvert server"
	case reasonLost:
		message = "the node's agent has lost its link" + advice
	case reasonNever:
		message = "no agent has linked from this node yet" + advice
	case reasonRevoked:
		message = "the node is in the chart's certificates.revokedNodes"
	default:
		return []byte(nodeapi.RemoveConnected), nil
	}
	return json.Marshal(map[string]map[string][]corev1.NodeCondition{"status": {"conditions": {{
		Type: nodeapi.Connected, Status: c.wanted.Status, Reason: c.wanted.Reason, Message: message,
		LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.NewTime(c.since),
	}}}})
}
