{{/* RBAC cannot hold a patch to one field. Where no admission policy does, the server gets such a right only if it is asked for. */}}

{{/* Non-empty if the chart has its admission policies. */}}
{{- define "culvert.policies" -}}
{{- if and .Values.admissionPolicy.enabled (include "culvert.since" (list . "1.30")) }}true{{ end }}
{{- end }}

{{/* Non-empty if the server keeps the Nodes' condition. */}}
{{- define "culvert.writesCondition" -}}
{{- $choice := .Values.nodeCondition.enabled }}
{{- if or (eq (toString $choice) "always") (and $choice (include "culvert.policies" .)) }}true{{ end }}
{{- end }}

{{/* Non-empty if the server may change Service culvert, where it adds the listed ports and removes them again. */}}
{{- define "culvert.writesService" -}}
{{- include "culvert.policies" . }}
{{- with .Values.ports }}
  {{- if or .kubeletReadOnly .existingConfigMap (include "culvert.csv" .http) (include "culvert.csv" .https) (include "culvert.csv" .localhost) }}true{{ end }}
{{- end }}
{{- range lookup "v1" "Service" .Release.Namespace "culvert" | dig "spec" "ports" list }}
  {{- regexFind `^port-` (toString .name) }}
{{- end }}
{{- end }}
