package kube

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"culvert.dev/culvert/pkg/internal/version"
)

// The ConfigMap and key that hold the URL that nodes join the cluster by.
const (
	APIServerConfigMap = "culvert-apiserver"
	APIServerKey       = "address"
)

const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount/"

// Config returns the client settings from a kubeconfig or, without one, from
// the pod's service account. A non-empty apiServer replaces the address.
func Config(program, kubeconfig, apiServer string) (*rest.Config, error) {
	if apiServer != "" {
		parsed, err := APIServerURL(apiServer)
		if err != nil {
			return nil, fmt.Errorf("--api-server: %w", err)
		}
		apiServer = parsed.String()
	}
	config, err := load(kubeconfig, apiServer)
	if err != nil {
		return nil, err
	}
	config.UserAgent = program + "/" + version.String()
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	return config, nil
}

func load(kubeconfig, apiServer string) (*rest.Config, error) {
	if kubeconfig != "" {
		config, err := clientcmd.BuildConfigFromFlags(apiServer, kubeconfig)
		if err != nil {
			return nil, fmt.Errorf("--kubeconfig: %w", err)
		}
		return config, nil
	}
	if apiServer == "" {
		config, err := rest.InClusterConfig()
		if err != nil {
			return nil, fmt.Errorf("no credentials: outside a pod, set --kubeconfig: %w", err)
		}
		return config, nil
	}
	// An edge pod may start without the variables that InClusterConfig needs.
	if _, err := os.Stat(serviceAccountDir + "token"); err != nil {
		return nil, fmt.Errorf("no credentials: outside a pod, set --kubeconfig: %w", err)
	}
	return &rest.Config{
		Host:            apiServer,
		BearerTokenFile: serviceAccountDir + "token",
		TLSClientConfig: rest.TLSClientConfig{CAFile: serviceAccountDir + "ca.crt"},
	}, nil
}

// APIServerURL reads an apiserver's address, with or without https://.
func APIServerURL(text string) (*url.URL, error) {
	full := strings.TrimSpace(text)
	if address, err := netip.ParseAddr(full); err == nil {
		full = net.JoinHostPort(address.String(), "443")
	}
	if !strings.Contains(full, "://") {
		full = "https://" + full
	}
	parsed, err := url.Parse(full)
	if err != nil || parsed.Scheme != "https" || parsed.Hostname() == "" || parsed.User != nil {
		return nil, errors.New("want host:port or https://host:port, with no credentials in it")
	}
	return parsed, nil
}
