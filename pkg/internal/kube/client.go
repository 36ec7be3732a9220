// Package kube connects Culvert to the apiserver: it reads the credentials, and
// has the agent's client.
package kube

import (
	"cmp"
	"fmt"
	"net/http"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
)

// Client reaches the few resources that an agent uses. Each of client-go's typed
// clients, and gentype too, would link and register far more, which would take a
// third of an agent's memory.
type Client struct {
	// HTTP carries the requests, with the credentials.
	HTTP *http.Client

	core, certificates *rest.RESTClient
	parameters         runtime.ParameterCodec
}

// NewClient returns a client for the cluster that config leads to. It makes no request.
func NewClient(config *rest.Config) (*Client, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion, &corev1.ConfigMap{}, &corev1.Event{}, &corev1.Namespace{}, &corev1.Secret{}, &corev1.Service{})
	scheme.AddKnownTypes(certificatesv1.SchemeGroupVersion, &certificatesv1.CertificateSigningRequest{})

	config = rest.CopyConfig(config)
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("making the API client: %w", err)
	}
	group := func(path string, version schema.GroupVersion) (*rest.RESTClient, error) {
		metav1.AddToGroupVersion(scheme, version)
		config.APIPath, config.GroupVersion = path, &version
		return rest.RESTClientForConfigAndClient(config, httpClient)
	}
	core, coreErr := group("/api", corev1.SchemeGroupVersion)
	certificates, err := group("/apis", certificatesv1.SchemeGroupVersion)
	if err = cmp.Or(coreErr, err); err != nil {
		return nil, fmt.Errorf("making the API client: %w", err)
	}
	return &Client{HTTP: httpClient, core: core, certificates: certificates, parameters: runtime.NewParameterCodec(scheme)}, nil
}

// CSRs returns the CertificateSigningRequests.
func (c *Client) CSRs() Resource[*certificatesv1.CertificateSigningRequest] {
	return newResource(c.certificates, c.parameters, "", "certificatesigningrequests", &certificatesv1.CertificateSigningRequest{})
}

// ConfigMaps returns those of a namespace.
func (c *Client) ConfigMaps(namespace string) Resource[*corev1.ConfigMap] {
	return newResource(c.core, c.parameters, namespace, "configmaps", &corev1.ConfigMap{})
}

// Events returns those of a namespace.
func (c *Client) Events(namespace string) Resource[*corev1.Event] {
	return newResource(c.core, c.parameters, namespace, "events", &corev1.Event{})
}

// Namespaces returns the cluster's.
func (c *Client) Namespaces() Resource[*corev1.Namespace] {
	return newResource(c.core, c.parameters, "", "namespaces", &corev1.Namespace{})
}

// Secrets returns those of a namespace.
func (c *Client) Secrets(namespace string) Resource[*corev1.Secret] {
	return newResource(c.core, c.parameters, namespace, "secrets", &corev1.Secret{})
}

// Services returns those of a namespace.
func (c *Client) Services(namespace string) Resource[*corev1.Service] {
	return newResource(c.core, c.parameters, namespace, "services", &corev1.Service{})
}

func newResource[T Object](group *rest.RESTClient, parameters runtime.ParameterCodec, namespace, plural string, empty T) Resource[T] {
	return Resource[T]{group, parameters, namespace, plural, empty}
}
