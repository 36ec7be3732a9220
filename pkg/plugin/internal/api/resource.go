package api

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

const pageSize = 500

// Resource is one kind of object, in one namespace or all.
type Resource[T any] struct {
	client                    *Client
	prefix, namespace, plural string
}

// Selection narrows a list, in the syntax of kubectl's selectors.
type Selection struct{ Labels, Fields string }

func (r Resource[T]) request(verb string) *rest.Request {
	return r.client.rest.Verb(verb).AbsPath(r.prefix).NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.plural)
}

// Get returns an object, or nil if there is none of that name.
func (r Resource[T]) Get(ctx context.Context, name string) (*T, error) {
	object, err := r.request("GET").Name(name).Do(ctx).Get()
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	if err != nil {
		return nil, r.failure("reading "+r.plural+"/"+name, err)
	}
	return r.typed(object)
}

// Each visits the selected objects. It holds one page of them at a time.
func (r Resource[T]) Each(ctx context.Context, selection Selection, visit func(*T)) error {
	options := metav1.ListOptions{LabelSelector: selection.Labels, FieldSelector: selection.Fields, Limit: pageSize}
	for {
		page, err := r.request("GET").VersionedParams(&options, scheme.ParameterCodec).Do(ctx).Get()
		if err != nil {
			return r.failure("listing "+r.plural, err)
		}
		err = meta.EachListItemWithAlloc(page, func(object runtime.Object) error {
			item, err := r.typed(object)
			if err == nil {
				visit(item)
			}
			return err
		})
		if err != nil {
			return err
		}
		if options.Continue, err = meta.NewAccessor().Continue(page); err != nil || options.Continue == "" {
			return err
		}
	}
}

// List returns the selected objects.
func (r Resource[T]) List(ctx context.Context, selection Selection) (all []*T, err error) {
	err = r.Each(ctx, selection, func(item *T) { all = append(all, item) })
	return all, err
}

// failure spares the user a request's long URL.
func (r Resource[T]) failure(attempt string, err error) error {
	if unsent, ok := errors.AsType[*url.Error](err); ok {
		return fmt.Errorf("no answer from the apiserver at %s; check your kubeconfig and context: %w", r.client.config.Host, unsent.Err)
	}
	return fmt.Errorf("%s: %w", attempt, err)
}

func (r Resource[T]) typed(object runtime.Object) (*T, error) {
	item, ok := any(object).(*T)
	if !ok {
		return nil, fmt.Errorf("the apiserver answered a request for %s with a %T", r.plural, object)
	}
	return item, nil
}

// Delete removes an object, unless it has gone already.
func (r Resource[T]) Delete(ctx context.Context, name string) error {
	return unlessGone(r.request("DELETE").Name(name).Do(ctx).Error())
}

// PatchStatus applies a strategic merge patch, unless the object has gone.
func (r Resource[T]) PatchStatus(ctx context.Context, name, patch string) error {
	return unlessGone(r.request("PATCH").SetHeader("Content-Type", string(types.StrategicMergePatchType)).
		Name(name).SubResource("status").Body([]byte(patch)).Do(ctx).Error())
}

func unlessGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// Proxy fetches a path from a pod's port or a node's kubelet, through the apiserver.
func (r Resource[T]) Proxy(ctx context.Context, name, path string, header http.Header) ([]byte, error) {
	request := r.request("GET").Name(name).SubResource("proxy").Suffix(path).SetHeader("Accept", "application/json, */*").MaxRetries(0)
	for key, values := range header {
		request.SetHeader(key, values...)
	}
	result := request.Do(ctx)
	if err := result.Error(); err != nil {
		return nil, err
	}
	return result.Raw()
}
