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

// openSite is an edge node with an address of its own, whose site allows the link port.
const openSite = "edge-d"

// onRealCluster measures on the whole lab, with the chart installed.
func onRealCluster(measure func(context.Context, *bench, *lab.Lab) ([]*report.Row, error), helmArgs ...string) func(context.Context, *bench) ([]*report.Row, error) {
	return func(ctx context.Context, b *bench) (_ []*report.Row, err error) {
		if _, ok := b.subject(); !ok {
			return nil, nil
		}
		if b.build {
			if output, err := exec.CommandContext(ctx, "make", "-C", b.root, "images").CombinedOutput(); err != nil {
				return nil, fmt.Errorf("make images: %w\n%s", err, output)
			}
		}
		cluster, err := lab.Up(ctx, lab.Options{Name: labName, Congestion: b.congestion})
		if err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, cluster.Close()) }()
		if _, err := cluster.AddNode(ctx, lab.NodeSpec{Name: openSite, Edge: true}); err != nil {
			return nil, err
		}
		if err := cluster.InstallCulvert(ctx, helmArgs...); err != nil {
			return nil, err
		}
		for node, way := range map[string]string{lab.EdgeA: lab.ViaAPIServer, lab.EdgeB: lab.ViaLinkPort, openSite: lab.ViaLinkPort} {
			if err := lab.Await(ctx, "the link of "+node, func(ctx context.Context) error { return cluster.CheckWay(ctx, node, way) }); err != nil {
				return nil, err
			}
		}
		return measure(ctx, b, cluster)
	}
}

// measureExec is what a person waits for: the whole of kubectl exec, through
// the tunnel and without it.
func measureExec(ctx context.Context, b *bench, cluster *lab.Lab) (rows []*report.Row, err error) {
	cloud := report.NewRow("kubectl exec on a cloud pod", "ms")
	rows = append(rows, cloud)
	for _, way := range []struct{ name, node string }{{"by address", openSite}, {"through the apiserver", lab.EdgeA}, {"by name", lab.EdgeB}} {
		if way.node == lab.EdgeB {
			apiserver, _, err := cluster.ByNameFromNotes(ctx)
			if err != nil {
				return rows, err
			}
			if err := cluster.StartAPIServer(ctx, apiserver); err != nil {
				return rows, err
			}
		}
		ratio := report.NewRow("kubectl exec on an edge pod over a cloud pod, "+way.name, "ratio", report.AtMost(1.1))
		rows = append(rows, ratio)
		for range b.rounds {
			atEdge, inCloud, err := compareExec(ctx, cluster, way.node)
			if err != nil {
				return rows, err
			}
			cloud.Add(report.Subject, inCloud)
			ratio.Add(report.Subject, atEdge/inCloud)
		}
	}
	return rows, nil
}

// compareExec returns median milliseconds. The cloud pod is not on the
// apiserver's host, so both cross a network.
func compareExec(ctx context.Context, cluster *lab.Lab, edge string) (atEdge, inCloud float64, err error) {
	const pairs = 10
	nodes := [2]string{edge, lab.Cloud2}
	for _, node := range nodes {
		err := lab.Await(ctx, "exec on "+node, func(ctx context.Context) error {
			_, err := timeExec(ctx, cluster, node)
			return err
		})
		if err != nil {
			return 0, 0, err
		}
	}
	var times [2][]float64
	for i := range 2 * pairs {
		which := (i + 1) / 2 % 2 // edge, cloud, cloud, edge, ...
		took, err := timeExec(ctx, cluster, nodes[which])
		if err != nil {
			return 0, 0, err
		}
		times[which] = append(times[which], milliseconds(took))
	}
	return report.Median(times[0]), report.Median(times[1]), nil
}

func timeExec(ctx context.Context, cluster *lab.Lab, node string) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, openLimit)
	defer cancel()
	start := time.Now()
	_, err := lab.Output(cluster.Kubectl(ctx, "exec", lab.PodOn(node), "--", "true"))
	return time.Since(start), err
}
