# Values for the kube-prometheus-stack chart, in namespace monitoring; see docs/scrapers.md.

prometheus:
  prometheusSpec:
    dnsPolicy: None
    dnsConfig:
      nameservers: [10.96.0.53] # Culvert's dns.clusterIP
      searches: [monitoring.svc.cluster.local, svc.cluster.local, cluster.local]
      options:
        - {name: ndots, value: "5"}

kubelet:
  serviceMonitor:
    relabelings: &by-name
      # The chart's default, which this list replaces and its rules rely on.
      - {action: replace, sourceLabels: [__metrics_path__], targetLabel: metrics_path}
      - {action: replace, sourceLabels: [node], targetLabel: __address__, replacement: "$1:10250"}
    cAdvisorRelabelings: *by-name
    probesRelabelings: *by-name
    resourceRelabelings: *by-name

prometheus-node-exporter:
  prometheus:
    monitor:
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: __address__, replacement: "$1:9100"}
