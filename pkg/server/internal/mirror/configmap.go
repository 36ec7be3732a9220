package mirror

import (
	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

// OfConfigMap returns a mirror of one ConfigMap's data.
func OfConfigMap(client corev1client.ConfigMapInterface, name string, changed func()) *Mirror[map[string]string] {
	return New(client, Named(name), func(c *corev1.ConfigMap) map[string]string { return c.Data }, func(string) { changed() })
}
