# Scrapes every node by name; see docs/scrapers.md. Prometheus's pod must resolve through
# culvert-dns, and mount the Secret of token.yaml at /var/run/secrets/culvert.
scrape_configs:
  - job_name: kubelet
    kubernetes_sd_configs: &nodes
      - role: node
    scheme: https
    authorization: &token
      credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    # Kubelets with self-signed certificates need insecure_skip_verify, as they would without a tunnel.
    tls_config: &cluster-ca
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    relabel_configs: &kubelet
      - {source_labels: [__meta_kubernetes_node_name], target_label: __address__, replacement: "$1:10250"}

  - job_name: cadvisor
    kubernetes_sd_configs: *nodes
    scheme: https
    metrics_path: /metrics/cadvisor
    authorization: *token
    tls_config: *cluster-ca
    relabel_configs: *kubelet

  # An exporter on a port in ports.http. The proxy takes the token, and does not pass it on.
  - job_name: node-exporter
    kubernetes_sd_configs: *nodes
    proxy_url: &proxy http://culvert.culvert-system.svc:10293
    authorization: &culvert-token
      credentials_file: /var/run/secrets/culvert/token
    relabel_configs:
      - {source_labels: [__meta_kubernetes_node_name], target_label: __address__, replacement: "$1:9100"}

  # An exporter on a port in ports.https. Give the CA of its certificate.
  # The proxy cannot see into TLS, so here the token goes in its URL.
  - job_name: tls-exporter
    kubernetes_sd_configs: *nodes
    proxy_url: http://scraper:CULVERT_TOKEN@culvert.culvert-system.svc:10293
    scheme: https
    tls_config: *cluster-ca
    relabel_configs:
      - {source_labels: [__meta_kubernetes_node_name], target_label: __address__, replacement: "$1:9443"}

  # An exporter on a port in ports.localhost. Cloud nodes have no agent to reach their loopback.
  - job_name: kube-proxy
    kubernetes_sd_configs:
      - role: node
        selectors:
          - {role: node, label: openyurt.io/is-edge-worker=true}
    proxy_url: *proxy
    authorization: *culvert-token
    relabel_configs:
      - {source_labels: [__meta_kubernetes_node_name], target_label: __address__, replacement: "$1:10249"}
