# Needs the chart's egress.tlsSecret; see docs/egress.md.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        tcp:
          url: https://127.0.0.1:8131
          tlsConfig:
            # The Secret's tls.crt if that is self-signed, else its issuer.
            caBundle: /etc/kubernetes/pki/culvert-connect.crt
            clientCert: /etc/kubernetes/pki/apiserver-kubelet-client.crt
            clientKey: /etc/kubernetes/pki/apiserver-kubelet-client.key
