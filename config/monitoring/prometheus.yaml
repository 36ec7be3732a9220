# Scrapes Culvert's servers, for a Prometheus without the operator; see docs/monitoring.md.
# It must be allowed to list and watch pods in Culvert's namespace.
scrape_configs:
  - job_name: culvert
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [culvert-system]}
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=culvert,app.kubernetes.io/component=server"}
    relabel_configs:
      # The port is server.listen.metrics. Pods with one address, as in an upgrade, become one target.
      - {source_labels: [__meta_kubernetes_pod_ip], regex: '([0-9.]+)', target_label: __address__, replacement: '$1:10265'}
      - {source_labels: [__meta_kubernetes_pod_ip], regex: '(.*:.*)', target_label: __address__, replacement: '[$1]:10265'}
