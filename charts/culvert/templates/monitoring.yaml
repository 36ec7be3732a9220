{{- include "culvert.tidy" . -}}
{{- define "culvert.monitoringMetadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- merge (include "culvert.labels" "monitoring" | fromYaml) (last .) (first .).Values.monitoring.labels | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "culvert.metadata" (list . "culvert-metrics" "monitoring") | nindent 2 }}
spec:
  clusterIP: None
  # An unready replica is the one worth looking at.
  publishNotReadyAddresses: true
  selector:
    {{- include "culvert.labels" "server" | nindent 4 }}
  ports:
    - name: metrics
      protocol: TCP
      port: {{ .Values.server.listen.metrics }}
      targetPort: {{ .Values.server.listen.metrics }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "culvert.monitoringMetadata" (list . "culvert" dict) | nindent 2 }}
spec:
  # The alerts and the dashboard expect job="culvert".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "culvert.labels" "monitoring" | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "culvert.monitoringMetadata" (list . "culvert" dict) | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "culvert.monitoringMetadata" (list . "culvert-dashboard" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  culvert.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
