{{- include "culvert.tidy" . -}}
{{- if include "culvert.policies" . -}}
{{- $accounts := printf "system:serviceaccount:%s:" .Release.Namespace }}
{{- $policies := list "culvert-agent-reports" -}}
# RBAC cannot hold an agent to one Event, and every kubelet may write any Event.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: culvert-agent-reports
  labels:
    {{- include "culvert.labels" "agent" | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: default
    objectSelector: {}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [events]
        operations: [CREATE, UPDATE]
        scope: Namespaced
  matchConditions:
    - name: by-or-like-an-agent
      expression: >-
        request.userInfo.username == '{{ $accounts }}culvert-agent' ||
        object.metadata.name.endsWith('.culvert-agent') ||
        object.?reason.orValue('').startsWith('CulvertAgent')
  variables:
    - name: node
      expression: object.involvedObject.?name.orValue('')
  validations:
    - expression: >-
        object.?reason.orValue('').startsWith('CulvertAgent') &&
        object.involvedObject.?kind.orValue('') == 'Node' &&
        object.metadata.name == variables.node + '.culvert-agent' &&
        size(object.?message.orValue('')) <= 1024 &&
        (request.userInfo.username == 'system:node:' + variables.node ||
         request.userInfo.username == '{{ $accounts }}culvert-agent' &&
         request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [variables.node])
      message: only a node's own agent may report why it has no Culvert link, in Event NODE.culvert-agent, and an agent may write no other Event
      reason: Forbidden
{{- if include "culvert.writesCondition" . }}
{{- $policies = append $policies "culvert-node-condition" }}
---
# RBAC cannot hold a patch of a Node's status to one condition, and that patch can change even labels.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: culvert-node-condition
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes/status]
        operations: [UPDATE]
        scope: Cluster
  matchConditions:
    - name: by-the-server
      expression: request.userInfo.username == '{{ $accounts }}culvert-server'
  validations:
    - expression: >-
        {{- range list "labels" "annotations" "finalizers" "ownerReferences" }}
        dyn(object.metadata).?{{ . }} == dyn(oldObject.metadata).?{{ . }} &&
        {{- end }}
        {{- range list "addresses" "daemonEndpoints" "capacity" "allocatable" "phase" "nodeInfo" "images" "volumesInUse" "volumesAttached" "config" "runtimeHandlers" "features" "declaredFeatures" }}
        dyn(object.status).?{{ . }} == dyn(oldObject.status).?{{ . }} &&
        {{- end }}
        object.status.?conditions.orValue([]).filter(c, c.type != 'CulvertConnected') ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type != 'CulvertConnected')
      message: Culvert's server may change nothing of a Node but its condition CulvertConnected
      reason: Forbidden
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "culvert.labels" (contains "agent" . | ternary "agent" "server") | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
