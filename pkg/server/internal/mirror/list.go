package mirror

import (
	"context"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

const pageSize = 500

// listed is an object of a list, already trimmed.
type listed[V any] struct {
	metav1.TypeMeta
	key   string
	value V
}

// DeepCopyObject implements runtime.Object. Nothing changes a listed.
func (l *listed[V]) DeepCopyObject() runtime.Object { return l }

// listTrimmed reads a page at a time and trims each before the next. A
// reflector would hold every whole object at once, and 10,000 whole Nodes take
// more memory than their links do.
func (m *Mirror[V]) listTrimmed(ctx context.Context) (runtime.Object, error) {
	all := &internalversion.List{}
	// With no resource version the list is current, and the limit is honoured.
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := m.source.ListWithContext(ctx, options)
		if err != nil {
			return nil, err
		}
		position, err := meta.ListAccessor(page)
		if err != nil {
			return nil, err
		}
		err = meta.EachListItem(page, func(item runtime.Object) error {
			key, value := store[V]{m}.entry(item)
			all.Items = append(all.Items, &listed[V]{key: key, value: value})
			return nil
		})
		if err != nil {
			return nil, err
		}
		all.ResourceVersion = position.GetResourceVersion()
		if options.Continue = position.GetContinue(); options.Continue == "" {
			return all, nil
		}
	}
}
