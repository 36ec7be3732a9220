{{/* What only a Deployment of servers has. */}}

{{/*
Every new pod is ready before an old one stops. But pods of the previous release let no other
server onto their node, so one of those has to go first.
*/}}
{{- define "culvert.deploymentRollout" -}}
{{- $unavailable := 0 }}
{{- range (lookup "apps/v1" "ReplicaSet" .Release.Namespace "").items }}
  {{- if and (hasPrefix "culvert-server-" .metadata.name) .spec.replicas (not (dig "metadata" "labels" "culvert.dev/shares-node" "" .)) }}
    {{- $unavailable = 1 }}
  {{- end }}
{{- end -}}
maxSurge: 100%
maxUnavailable: {{ $unavailable }}
{{- end }}

{{/* Without this, a pod that one of those keeps out would wait minutes for the scheduler's next look. */}}
{{- define "culvert.deploymentAntiAffinity" -}}
podAntiAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    - topologyKey: kubernetes.io/hostname
      labelSelector:
        matchLabels:
          {{- include "culvert.labels" "server" | nindent 10 }}
        matchExpressions:
          - {key: pod-template-hash, operator: Exists}
          - {key: culvert.dev/shares-node, operator: DoesNotExist}
{{- end }}

{{/* Spreads the pods of one revision over the nodes, and lets them run beside those that they replace. */}}
{{- define "culvert.deploymentSpread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: DoNotSchedule
    labelSelector:
      matchLabels:
        {{- include "culvert.labels" "server" | nindent 8 }}
    matchLabelKeys: [pod-template-hash]
{{- end }}
