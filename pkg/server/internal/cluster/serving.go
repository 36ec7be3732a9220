package cluster

import (
	"context"
	"fmt"
	"path"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/latest"
	"culvert.dev/culvert/pkg/internal/throttle"
	"culvert.dev/culvert/pkg/server/internal/mirror"
)

// ServingLabel is on the server pods that Culvert's Services select.
const ServingLabel = "culvert.dev/serving"

const (
	serverLabels = "app.kubernetes.io/name=culvert,app.kubernetes.io/component=server"
	labelTimeout = 5 * time.Second
	labelRetry   = time.Second
)

// standing is how kube-proxy would treat a pod's endpoint, from worst to best.
type standing int

const (
	unready standing = iota
	readyButStopping
	ready
)

type hostPod struct {
	standing standing
	labelled bool
}

func trimHostPod(pod *corev1.Pod) hostPod {
	trimmed := hostPod{labelled: pod.Labels[ServingLabel] == "true"}
	if slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	}) {
		trimmed.standing = ready
		if pod.DeletionTimestamp != nil {
			trimmed.standing = readyButStopping
		}
	}
	return trimmed
}

// LabelServing keeps ServingLabel on those server pods of a node that stand best, until ctx ends.
//
// In an upgrade a host has several pods with one address and the same ports. kube-proxy keeps
// any one of such endpoints, so an unready pod could hide a ready one. Which process answers
// does not matter, so every server on the host may run this: all come to the same labels.
func LabelServing(ctx context.Context, pods corev1client.PodInterface, node string) {
	bell := latest.NewBell()
	here := mirror.New(pods, mirror.Selection{Labels: serverLabels, Fields: "spec.nodeName=" + node}, trimHostPod, func(string) { bell.Ring() })
	var mirroring sync.WaitGroup
	defer mirroring.Wait()
	mirroring.Go(func() { here.Run(ctx) })

	repeats := throttle.New(time.Minute, 1)
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-bell:
		case <-retry:
		}
		if err := relabel(ctx, pods, here.Snapshot()); err != nil && ctx.Err() == nil {
			retry = time.After(labelRetry)
			if repeats.Allow("") {
				klog.FromContext(ctx).Error(err, "Culvert's Services may not lead to this host; will keep trying")
			}
		}
	}
}

// relabel adds before it removes, so that the host never drops out of the Services.
func relabel(ctx context.Context, pods corev1client.PodInterface, here map[string]hostPod) error {
	ctx, cancel := context.WithTimeout(ctx, labelTimeout)
	defer cancel()
	best := unready
	for _, pod := range here {
		best = max(best, pod.standing)
	}
	for _, step := range []struct {
		labelled bool
		value    string
	}{{true, `"true"`}, {false, "null"}} {
		for key, pod := range here {
			if wanted := pod.standing == best; wanted != step.labelled || wanted == pod.labelled {
				continue
			}
			// The status has the labels too, and the right to patch it cannot change an image.
			patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%s}}}`, ServingLabel, step.value)
			if _, err := pods.Patch(ctx, path.Base(key), types.MergePatchType, patch, metav1.PatchOptions{}, "status"); err != nil && !apierrors.IsNotFound(err) {
				return fmt.Errorf("setting the label %s of pod %s to %s: %w", ServingLabel, key, step.value, err)
			}
		}
	}
	return nil
}
