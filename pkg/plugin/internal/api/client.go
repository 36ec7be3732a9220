// Package api is the plugin's way to the apiserver: lists that come in pages,
// and port-forwards. It stands on client-go's REST client alone, since the typed
// clients would double each platform's build.
package api

import (
	"cmp"
	"fmt"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

const (
	// requestTimeout outlasts the 30 s for which the apiserver dials a kubelet, so that its error arrives.
	requestTimeout    = 40 * time.Second
	requestsPerSecond = 100
)

// Client is safe for concurrent use.
type Client struct {
	config *rest.Config
	rest   *rest.RESTClient
}

// New returns a client. It makes no request.
func New(config *rest.Config) (*Client, error) {
	config = rest.CopyConfig(config)
	config.Timeout = cmp.Or(config.Timeout, requestTimeout)
	config.QPS, config.Burst = requestsPerSecond, requestsPerSecond
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = scheme.Codecs.WithoutConversion()
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.WarningHandler = rest.NoWarnings{}
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("making the API client: %w", err)
	}
	return &Client{config, client}, nil
}

const core = "/api/v1"

// Nodes are the cluster's Nodes.
func (c *Client) Nodes() Resource[corev1.Node] { return Resource[corev1.Node]{c, core, "", "nodes"} }

// Namespaces are the cluster's Namespaces.
func (c *Client) Namespaces() Resource[corev1.Namespace] {
	return Resource[corev1.Namespace]{c, core, "", "namespaces"}
}

// Pods are those of a namespace. Here and below, an empty one means all.
func (c *Client) Pods(namespace string) Resource[corev1.Pod] {
	return Resource[corev1.Pod]{c, core, namespace, "pods"}
}

// Services are those of a namespace.
func (c *Client) Services(namespace string) Resource[corev1.Service] {
	return Resource[corev1.Service]{c, core, namespace, "services"}
}

// ConfigMaps are those of a namespace.
func (c *Client) ConfigMaps(namespace string) Resource[corev1.ConfigMap] {
	return Resource[corev1.ConfigMap]{c, core, namespace, "configmaps"}
}

// Secrets are those of a namespace.
func (c *Client) Secrets(namespace string) Resource[corev1.Secret] {
	return Resource[corev1.Secret]{c, core, namespace, "secrets"}
}

// Events are those of a namespace.
func (c *Client) Events(namespace string) Resource[corev1.Event] {
	return Resource[corev1.Event]{c, core, namespace, "events"}
}

// DaemonSets are those of a namespace.
func (c *Client) DaemonSets(namespace string) Resource[appsv1.DaemonSet] {
	return Resource[appsv1.DaemonSet]{c, "/apis/apps/v1", namespace, "daemonsets"}
}

// Deployments are those of a namespace.
func (c *Client) Deployments(namespace string) Resource[appsv1.Deployment] {
	return Resource[appsv1.Deployment]{c, "/apis/apps/v1", namespace, "deployments"}
}

// Leases are those of a namespace.
func (c *Client) Leases(namespace string) Resource[coordinationv1.Lease] {
	return Resource[coordinationv1.Lease]{c, "/apis/coordination.k8s.io/v1", namespace, "leases"}
}

// CSRs are the cluster's certificate requests.
func (c *Client) CSRs() Resource[certificatesv1.CertificateSigningRequest] {
	return Resource[certificatesv1.CertificateSigningRequest]{c, "/apis/certificates.k8s.io/v1", "", "certificatesigningrequests"}
}

const admission = "/apis/admissionregistration.k8s.io/v1"

// ValidatingWebhooks are the cluster's configurations of that kind.
func (c *Client) ValidatingWebhooks() Resource[admissionv1.ValidatingWebhookConfiguration] {
	return Resource[admissionv1.ValidatingWebhookConfiguration]{c, admission, "", "validatingwebhookconfigurations"}
}

// MutatingWebhooks are the cluster's configurations of that kind.
func (c *Client) MutatingWebhooks() Resource[admissionv1.MutatingWebhookConfiguration] {
	return Resource[admissionv1.MutatingWebhookConfiguration]{c, admission, "", "mutatingwebhookconfigurations"}
}
