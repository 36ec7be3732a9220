package kube

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
)

// Object is a pointer to an API type, such as *corev1.Node.
type Object interface {
	runtime.Object
	metav1.Object
}

// Resource is one kind of object, in one namespace if it has those. Its methods
// are those of client-go's typed clients, so either can serve a caller.
type Resource[T Object] struct {
	group             *rest.RESTClient
	parameters        runtime.ParameterCodec
	namespace, plural string
	empty             T
}

// Get reads an object.
func (r Resource[T]) Get(ctx context.Context, name string, options metav1.GetOptions) (T, error) {
	return r.do(ctx, r.narrow(r.group.Get(), &options).Name(name))
}

// Create adds an object, and returns it as stored.
func (r Resource[T]) Create(ctx context.Context, object T, options metav1.CreateOptions) (T, error) {
	return r.do(ctx, r.narrow(r.group.Post(), &options).Body(object))
}

// Update replaces an object, and returns it as stored.
func (r Resource[T]) Update(ctx context.Context, object T, options metav1.UpdateOptions) (T, error) {
	return r.do(ctx, r.narrow(r.group.Put(), &options).Name(object.GetName()).Body(object))
}

// Watch follows the selected objects.
func (r Resource[T]) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	return r.narrow(r.group.Get(), &options).Watch(ctx)
}

func (r Resource[T]) narrow(request *rest.Request, options runtime.Object) *rest.Request {
	return request.NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.plural).VersionedParams(options, r.parameters)
}

func (r Resource[T]) do(ctx context.Context, request *rest.Request) (T, error) {
	answer := r.empty.DeepCopyObject().(T)
	return answer, request.Do(ctx).Into(answer)
}
