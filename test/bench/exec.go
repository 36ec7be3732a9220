package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"time"

	"culvert.dev/culvert/test/bench/internal/report"
	"culvert.dev/culvert/test/lab"
)

// measureExec is what a person waits for: the whole of kubectl exec on a real
// cluster with the chart installed, through the tunnel and without it.
func measureExec(ctx context.Context, b *bench) (_ []*report.Row, err error) {
	if _, ok := b.subject(); !ok {
		return nil, nil
	}
	if b.build {
		if output, err := exec.CommandContext(ctx, "make", "-C", b.root, "images").CombinedOutput(); err != nil {
			return nil, fmt.Errorf("make images: %w\n%s", err, output)
		}
	}
	cluster, err := lab.Up(ctx, lab.Options{Name: labName})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, cluster.Close()) }()
	if err := cluster.InstallCulvert(ctx); err != nil {
		return nil, err
	}
	// The cloud pod is not on the apiserver's host, so both cross a network.
	nodes := [2]string{lab.EdgeA, lab.Cloud2}
	for _, node := range nodes {
		err := lab.Await(ctx, "exec on "+node, func(ctx context.Context) error {
			_, err := timeExec(ctx, cluster, node)
			return err
		})
		if err != nil {
			return nil, err
		}
	}

	const pairs = 10
	edge := report.NewRow("kubectl exec on an edge pod", "ms")
	ratio := report.NewRow("kubectl exec on an edge pod over a cloud pod", "ratio", report.AtMost(1.1))
	for range b.rounds {
		var times [2][]float64
		for i := range 2 * pairs {
			which := (i + 1) / 2 % 2 // edge, cloud, cloud, edge, ...
			took, err := timeExec(ctx, cluster, nodes[which])
			if err != nil {
				return nil, err
			}
			times[which] = append(times[which], milliseconds(took))
		}
		edge.Add(report.Subject, report.Median(times[0]))
		ratio.Add(report.Subject, report.Median(times[0])/report.Median(times[1]))
	}
	return []*report.Row{edge, ratio}, nil
}

func timeExec(ctx context.Context, cluster *lab.Lab, node string) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, openLimit)
	defer cancel()
	start := time.Now()
	_, err := lab.Output(cluster.Kubectl(ctx, "exec", lab.PodOn(node), "--", "true"))
	return time.Since(start), err
}
