{{/* In an upgrade a new pod starts beside the old one, and takes over once it has shown that it works. */}}

{{/* Takes (program, further arguments...). Both pods share the health port, so only this asks the new process itself. */}}
{{- define "culvert.startupProbe" -}}
startupProbe:
  exec:
    command: {{ concat (list (print "/usr/local/bin/" (first .)) "started") (rest .) | toJson }}
  periodSeconds: 1
  timeoutSeconds: 5
  # A restart would not help one that waits for a certificate or a link.
  failureThreshold: 2147483647
{{- end }}

{{/* Non-empty if the servers keep the label culvert.dev/serving on each host's best pod. */}}
{{- define "culvert.labelsServing" -}}
{{- if eq .Values.server.kind "DaemonSet" }}{{ include "culvert.policies" . }}{{ end }}
{{- end }}

{{/*
The part of a Service that selects the servers. Of the pods on one host, kube-proxy keeps any
one, so a new one that is unready could hide the old one. The label prevents that.

While pods without it serve, as the previous release's do, the Services cannot select by it. One
host at a time may then be hidden. If that is the only one, its readiness is ignored instead.
*/}}
{{- define "culvert.serverSelector" -}}
{{- $byLabel := include "culvert.labelsServing" . }}
{{- $hosts := dict }}
{{- range (lookup "discovery.k8s.io/v1" "EndpointSlice" .Release.Namespace "").items }}
  {{- if eq (dig "metadata" "labels" "kubernetes.io/service-name" "" .) "culvert-link" }}
    {{- range .endpoints }}
      {{- $pod := lookup "v1" "Pod" $.Release.Namespace (dig "targetRef" "name" "none" .) }}
      {{- if and (eq $.Values.server.kind "DaemonSet") (dig "spec" "hostNetwork" false $pod) }}
        {{- $_ := set $hosts (dig "spec" "nodeName" "" $pod) true }}
        {{- if and (dig "conditions" "serving" true .) (not (dig "conditions" "terminating" false .)) (not (dig "metadata" "labels" "culvert.dev/serving" "" $pod)) }}
          {{- $byLabel = "" }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end -}}
selector:
  {{- include "culvert.labels" "server" | nindent 2 }}
  {{- if $byLabel }}
  culvert.dev/serving: "true"
  {{- else if eq (len $hosts) 1 }}
publishNotReadyAddresses: true
  {{- end }}
{{- end }}
