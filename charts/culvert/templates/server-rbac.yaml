{{- include "culvert.tidy" . -}}
{{- define "culvert.serverSubject" -}}
subjects:
  - kind: ServiceAccount
    name: culvert-server
    namespace: {{ quote .Release.Namespace }}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "culvert.metadata" (list . "culvert-server" "server") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: culvert-server
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
rules:
  # The node table, and the Services whose names and addresses no node may take.
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  {{- if .Values.pods.enabled }}
  # Which node has the pod with an address.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Which pods a Service leads to.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- end }}
  {{- if include "culvert.writesCondition" . }}
  # The condition CulvertConnected. An admission policy holds it to that.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  # Its own requests, and those that it approves and signs.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get, list, watch]
  {{- if eq .Values.certificates.approval "manual" }}
  # Clears away a pending request whose sender has restarted and filed another.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [delete]
  {{- end }}
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [culvert.dev/agent, culvert.dev/server]
    verbs: [approve, sign]
  {{- if .Values.konnectivity.tlsSecret }}
  # Learns a stock konnectivity agent's node from its token.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: culvert-server
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: culvert-server
{{ include "culvert.serverSubject" . }}
---
# The server creates objects by server-side apply or PUT, so "create" can be held to their names.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "culvert.metadata" (list . "culvert-server" "server") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    {{- with .Values.certificates.caSecret }}
    resourceNames: [{{ quote . }}]
    verbs: [get, list, watch]
    {{- else }}
    resourceNames: [culvert-ca]
    verbs: [get, list, watch, create, patch, update]
    {{- end }}
  # Not the ports ConfigMap: what agents may dial is the administrator's to say.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [culvert-info, culvert-apiserver, culvert-nodes{{ if .Values.dns.yurtTunnelNodes }}, yurt-tunnel-nodes{{ end }}]
    verbs: [get, list, watch, create, patch]
  # The revoked nodes are the administrator's to say too.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [culvert-revoked]
    verbs: [list, watch]
  {{- if include "culvert.writesService" . }}
  # Adds the listed ports. An admission policy holds it to that.
  - apiGroups: [""]
    resources: [services]
    resourceNames: [culvert]
    verbs: [patch]
  {{- end }}
  # Finds the other replicas.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Finds the node of a pod that asks for a certificate.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  {{- if include "culvert.labelsServing" . }}
  # Labels the pod on its host that the Services should lead to. An admission policy holds it to that.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [culvert-leader]
    verbs: [get, create, update]
  # Learns whether a successor will take over its iptables rules.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [culvert-server]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [{{ quote .Release.Namespace }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "culvert.metadata" (list . "culvert-server" "server") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: culvert-server
{{ include "culvert.serverSubject" . }}
---
# Kubernetes keeps Events about Nodes in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: culvert-server-events
  namespace: default
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: culvert-server-events
  namespace: default
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: culvert-server-events
{{ include "culvert.serverSubject" . }}
---
# The address that nodes join by. kubeadm lets only anonymous callers read it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: culvert-server-cluster-info
  namespace: kube-public
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-info]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: culvert-server-cluster-info
  namespace: kube-public
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: culvert-server-cluster-info
{{ include "culvert.serverSubject" . }}
