package fleet

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"culvert.dev/culvert/test/lab"
)

// Node is an edge node of the simulated fleet.
type Node struct {
	Name    string
	UID     types.UID
	Address netip.Addr
}

// Each calls do for the numbers below count, 32 at a time, until one fails.
func Each(ctx context.Context, count int, do func(ctx context.Context, i int) error) error {
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(32)
	for i := range count {
		calls.Go(func() error {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			return do(ctx, i)
		})
	}
	return calls.Wait()
}

// Connected is the condition of a node that has been linked before.
func Connected() corev1.NodeCondition {
	return corev1.NodeCondition{Type: "CulvertConnected", Status: corev1.ConditionTrue, Reason: "Linked"}
}

// AddNodes creates the Nodes of count further edge nodes.
func (r *Rig) AddNodes(ctx context.Context, count int, conditions ...corev1.NodeCondition) ([]Node, error) {
	nodes, first := make([]Node, count), r.nodes
	r.nodes += count
	return nodes, Each(ctx, count, func(ctx context.Context, i int) (err error) {
		number := first + i
		address := netip.AddrFrom4([4]byte{100, 64, byte(number / 250), byte(number%250 + 1)})
		nodes[i], err = r.AddNode(ctx, fmt.Sprintf("edge-%05d", number), address, lab.EdgeLabel, "true", conditions...)
		return err
	})
}

// AddNode creates a Node with one label more than a kubelet gives it.
func (r *Rig) AddNode(ctx context.Context, name string, address netip.Addr, label, value string, conditions ...corev1.NodeCondition) (Node, error) {
	object := nodeObject(name, address)
	object.Labels[label] = value
	object.Status.Conditions = append(object.Status.Conditions, conditions...)
	created, err := r.Client.CoreV1().Nodes().Create(ctx, object, metav1.CreateOptions{})
	if err != nil {
		return Node{}, err
	}
	return Node{Name: name, UID: created.UID, Address: address}, nil
}

// nodeObject has the bulk of a real Node, most of which is its list of images.
func nodeObject(name string, address netip.Addr) *corev1.Node {
	resources := corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse("4"), corev1.ResourceMemory: resource.MustParse("8Gi"),
		corev1.ResourceEphemeralStorage: resource.MustParse("64Gi"), corev1.ResourcePods: resource.MustParse("110"),
	}
	id := fmt.Sprintf("%x", sha256.Sum256([]byte(name)))[:32]
	n := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name:   name,
			Labels: map[string]string{corev1.LabelHostname: name, corev1.LabelOSStable: "linux", corev1.LabelArchStable: "arm64"},
		},
		Status: corev1.NodeStatus{
			Addresses:       []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address.String()}, {Type: corev1.NodeHostName, Address: name}},
			DaemonEndpoints: corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: KubeletPort}},
			Capacity:        resources,
			Allocatable:     resources,
			NodeInfo:        corev1.NodeSystemInfo{MachineID: id, SystemUUID: id, BootID: id, OperatingSystem: "linux", Architecture: "arm64"},
		},
	}
	for _, kind := range []corev1.NodeConditionType{corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure} {
		n.Status.Conditions = append(n.Status.Conditions, corev1.NodeCondition{
			Type: kind, Status: corev1.ConditionUnknown, LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.Now(),
			Reason: "Simulated", Message: "no kubelet runs on this node",
		})
	}
	for i := range 20 {
		image := fmt.Sprint("registry.example/edge/application-", i)
		digest := sha256.Sum256([]byte(image))
		n.Status.Images = append(n.Status.Images, corev1.ContainerImage{Names: []string{fmt.Sprintf("%s@sha256:%x", image, digest), image + ":1.0"}, SizeBytes: 50 << 20})
	}
	return n
}

// Heartbeats updates each Node's status as an idle kubelet does.
func (r *Rig) Heartbeats(ctx context.Context, nodes []Node) error {
	// The API keeps whole seconds, and does not store a write that changes nothing.
	now := time.Now().Add(time.Second).UTC().Format(time.RFC3339)
	patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready","lastHeartbeatTime":%q}]}}`, now)
	return Each(ctx, len(nodes), func(ctx context.Context, i int) error {
		_, err := r.Client.CoreV1().Nodes().PatchStatus(ctx, nodes[i].Name, patch)
		return err
	})
}

// SetAddress changes the address that a Node reports. Its agent keeps the old one.
func (r *Rig) SetAddress(ctx context.Context, node string, address netip.Addr) error {
	patch := fmt.Appendf(nil, `[{"op":"replace","path":"/status/addresses/0/address","value":%q}]`, address)
	_, err := r.Client.CoreV1().Nodes().Patch(ctx, node, types.JSONPatchType, patch, metav1.PatchOptions{}, "status")
	return err
}
