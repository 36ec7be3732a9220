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
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
