{{- include "culvert.tidy" . -}}
{{- $listen := .Values.server.listen }}
{{- $selector := include "culvert.serverSelector" . }}
{{- $link := .Values.server.service -}}
# Edge nodes' names resolve to this Service. The server adds the other listed ports.
apiVersion: v1
kind: Service
metadata:
  {{- include "culvert.metadata" (list . "culvert" "server") | nindent 2 }}
spec:
  {{- $selector | nindent 2 }}
  {{- include "culvert.preferSameNode" . | nindent 2 }}
  ports:
    - name: kubelet
      protocol: TCP
      port: {{ .Values.ports.kubelet }}
      targetPort: {{ $listen.name }}
    - name: proxy
      protocol: TCP
      port: {{ $listen.proxy }}
      targetPort: {{ $listen.proxy }}
    {{- if .Values.members.enabled }}
    - name: members
      protocol: TCP
      port: {{ $listen.members }}
      targetPort: {{ $listen.members }}
    {{- end }}
---
# Agents dial this Service, and replicas find each other among its endpoints.
apiVersion: v1
kind: Service
metadata:
  {{- include "culvert.metadata" (list . "culvert-link" "server") | nindent 2 }}
  {{- with $link.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $link.type }}
  {{- with include "culvert.csv" $link.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ splitList "," . | toJson }}
  {{- end }}
  {{- if eq $link.externalTrafficPolicy "Local" }}
  externalTrafficPolicy: Local
  {{- end }}
  {{- if eq $link.type "NodePort" }}
  # Agents are given the hosts' addresses of both families.
  ipFamilyPolicy: PreferDualStack
  {{- end }}
  {{- $selector | nindent 2 }}
  ports:
    - name: link
      protocol: TCP
      port: {{ $link.port | default $listen.link }}
      targetPort: {{ $listen.link }}
      {{- with $link.nodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- if .Values.konnectivity.tlsSecret }}
    - name: konnectivity
      protocol: TCP
      port: {{ .Values.konnectivity.service.port | default $listen.konnectivity }}
      targetPort: {{ $listen.konnectivity }}
      {{- with .Values.konnectivity.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
{{- if .Values.dns.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "culvert.metadata" (list . "culvert-dns" "server") | nindent 2 }}
spec:
  {{- with .Values.dns.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  {{- $selector | nindent 2 }}
  {{- include "culvert.preferSameNode" . | nindent 2 }}
  ports:
    - name: dns
      protocol: UDP
      port: 53
      targetPort: {{ $listen.dns }}
    - name: dns-tcp
      protocol: TCP
      port: 53
      targetPort: {{ $listen.dns }}
{{- end }}
