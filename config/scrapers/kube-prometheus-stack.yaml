# Values for the kube-prometheus-stack chart, 69.8.1 or later, in namespace monitoring; see docs/scrapers.md.

# Its targets come from the operator, which may keep only one node for each address.
kubelet:
  serviceMonitor:
    enabled: false

prometheus:
  prometheusSpec:
    dnsPolicy: None
    dnsConfig:
      nameservers: [CULVERT_DNS] # the address of Service culvert-dns
      searches: [monitoring.svc.cluster.local, svc.cluster.local, cluster.local]
      options:
        - {name: ndots, value: "5"}

    # In its place: a target for each Node, with the labels that the chart's rules and dashboards expect.
    additionalScrapeConfigs:
      - &kubelet
        job_name: kubelet-metrics
        metrics_path: /metrics
        kubernetes_sd_configs:
          - role: node
        scheme: https
        honor_labels: true
        authorization:
          credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
        # As in the chart. If the cluster's CA signs your kubelets' certificates, give ca_file instead.
        tls_config:
          insecure_skip_verify: true
        relabel_configs:
          - {source_labels: [__meta_kubernetes_node_name], target_label: __address__, replacement: "$1:10250"}
          - {source_labels: [__meta_kubernetes_node_name], target_label: node}
          - {source_labels: [__metrics_path__], target_label: metrics_path}
          - {target_label: job, replacement: kubelet}
      - <<: *kubelet
        job_name: kubelet-cadvisor
        metrics_path: /metrics/cadvisor
      - <<: *kubelet
        job_name: kubelet-probes
        metrics_path: /metrics/probes

prometheus-node-exporter:
  prometheus:
    monitor:
      proxyUrl: http://culvert.culvert-system.svc:10293
      # The Secret of token.yaml. The proxy ignores the user's name.
      basicAuth:
        username: {name: culvert-scraper, key: namespace}
        password: {name: culvert-scraper, key: token}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: __address__, replacement: "$1:9100"}
