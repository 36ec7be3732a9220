package authority

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"culvert.dev/culvert/pkg/internal/pki"
)

type csr = certificatesv1.CertificateSigningRequest

// Reasons in a denied CSR's condition, and in the metric.
const (
	reasonRequester  = "WrongRequester"
	reasonNotBound   = "NotBoundToPod"
	reasonOtherNode  = "OtherNode"
	reasonRevoked    = "NodeRevoked"
	reasonNoNode     = "NodeNotFound"
	reasonNoMember   = "MemberNotFound"
	reasonMalformed  = "MalformedRequest"
	reasonSubject    = "WrongSubject"
	reasonNames      = "WrongNames"
	reasonUsages     = "WrongUsages"
	reasonCA         = "CARequested"
	reasonExtensions = "ExtraExtensions"
	reasonWeakKey    = "WeakKey"
	reasonLimit      = "TooManyRequests"
)

// What the apiserver records of a pod's token. A requester cannot set these.
const (
	extraPodName  = "authentication.kubernetes.io/pod-name"
	extraPodUID   = "authentication.kubernetes.io/pod-uid"
	extraNodeName = "authentication.kubernetes.io/node-name"
)

// denial is a final answer. Any other error is worth another try.
type denial struct{ reason, message string }

func (d *denial) Error() string { return d.message }

func deny(reason, format string, args ...any) error {
	return &denial{reason, fmt.Sprintf(format, args...)}
}

// requesterNode returns the node that the CSR's author has proved to be on.
func (o *Options) requesterNode(ctx context.Context, request *csr, role pki.Role) (string, error) {
	user := request.Spec.Username
	if node, ok := strings.CutPrefix(user, "system:node:"); ok && role == pki.Agent && slices.Contains(request.Spec.Groups, "system:nodes") {
		return node, nil
	}
	account := o.AgentAccount
	if role != pki.Agent { // A server files the members' requests too.
		account = o.ServerAccount
	}
	if user != "system:serviceaccount:"+o.Namespace+":"+account {
		return "", deny(reasonRequester, "%.300q may not use signer %s, which is for ServiceAccount %s/%s", user, role.SignerName(), o.Namespace, account)
	}

	extra := func(key string) string {
		if values := request.Spec.Extra[key]; len(values) == 1 {
			return values[0]
		}
		return ""
	}
	podName := extra(extraPodName)
	if podName == "" {
		return "", deny(reasonNotBound, "the token is not bound to a pod, so it proves no node; use the pod's projected token")
	}
	if node := extra(extraNodeName); node != "" {
		return node, nil
	}

	// Older apiservers name only the pod. A kubelet can make a mirror pod of
	// any name, so the name alone proves nothing.
	pod, err := o.Client.CoreV1().Pods(o.Namespace).Get(ctx, podName, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return "", fmt.Errorf("look up the requester's pod: %w", err)
	}
	if err != nil || string(pod.UID) != extra(extraPodUID) || pod.Spec.ServiceAccountName != account ||
		pod.Spec.NodeName == "" || metav1.HasAnnotation(pod.ObjectMeta, corev1.MirrorPodAnnotationKey) {
		return "", deny(reasonNotBound, "the token's pod %.300q is gone, was replaced, or is on no node", podName)
	}
	return pod.Spec.NodeName, nil
}

// review returns the CSR's key if the CSR asks for exactly what that role may have on that node.
func (o *Options) review(request *csr, role pki.Role, node string) (crypto.PublicKey, error) {
	if role != pki.Member && o.Revoked(node) {
		return nil, deny(reasonRevoked, "node %q is revoked; take it off the chart's certificates.revokedNodes to let it back in", node)
	}
	block, _ := pem.Decode(request.Spec.Request)
	if block == nil || block.Type != "CERTIFICATE REQUEST" {
		return nil, deny(reasonMalformed, "the request is not a PEM block of type CERTIFICATE REQUEST")
	}
	content, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, deny(reasonMalformed, "the request cannot be parsed: %.200s", err)
	}
	if err := checkKey(content.PublicKey); err != nil {
		return nil, deny(reasonWeakKey, "%s", err)
	}
	if err := content.CheckSignature(); err != nil {
		return nil, deny(reasonMalformed, "the request is not signed by its own key: %.200s", err)
	}

	named, ok := role.NodeIn(content.Subject)
	switch {
	case !ok || len(content.Subject.Names) != 2 || role == pki.Member && named != node:
		return nil, deny(reasonSubject, "the subject must be just %q, not %.300q", role.Subject(node).String(), content.Subject.String())
	case named != node:
		return nil, deny(reasonOtherNode, "the request names node %.300q, but comes from node %q; check --node-name", named, node)
	case !slices.Equal(content.DNSNames, role.DNSNames()) || len(content.IPAddresses)+len(content.EmailAddresses)+len(content.URIs) > 0:
		return nil, deny(reasonNames, "the alternative names must be just %q", role.DNSNames())
	case !sets.New(request.Spec.Usages...).Equal(sets.New(role.Usages()...)):
		return nil, deny(reasonUsages, "the usages must be just %q", role.Usages())
	}
	return content.PublicKey, checkExtensions(content)
}

func checkExtensions(content *x509.CertificateRequest) error {
	const alternativeNames, basicConstraints = "2.5.29.17", "2.5.29.19"
	for _, extension := range content.Extensions {
		switch id := extension.Id.String(); id {
		case alternativeNames:
		case basicConstraints:
			var constraints struct {
				IsCA bool `asn1:"optional"`
			}
			if _, err := asn1.Unmarshal(extension.Value, &constraints); err != nil || constraints.IsCA {
				return deny(reasonCA, "the request asks to be a CA")
			}
		default:
			return deny(reasonExtensions, "the request asks for extension %.100s; only the signer sets extensions", id)
		}
	}
	return nil
}

func checkKey(key crypto.PublicKey) error {
	switch key := key.(type) {
	case *ecdsa.PublicKey:
		if key.Params().BitSize >= 256 {
			return nil
		}
	case *rsa.PublicKey:
		// Larger keys would make every handshake costly for the server.
		if bits := key.N.BitLen(); bits >= 2048 && bits <= 8192 {
			return nil
		}
	case ed25519.PublicKey:
		return nil
	}
	return errors.New("the key must be ECDSA of at least 256 bits, Ed25519, or RSA of 2048 to 8192 bits")
}
