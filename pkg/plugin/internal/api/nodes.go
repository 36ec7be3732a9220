package api

import (
	"context"

	corev1 "k8s.io/api/core/v1"
)

// ListNodes returns the Nodes that match a label selector, less their bulkiest fields.
func (c *Client) ListNodes(ctx context.Context, selector string) (all []*corev1.Node, err error) {
	err = c.Nodes().Each(ctx, Selection{Labels: selector}, func(node *corev1.Node) {
		node.ManagedFields, node.Annotations, node.Status.Images = nil, nil, nil
		all = append(all, node)
	})
	return all, err
}
