{{- include "culvert.tidy" . -}}
{{- if include "culvert.policies" . -}}
# A kubelet may create mirror pods with any labels, and so join Culvert's Services.
# Only pods with Culvert's label are looked at, so static pods in kube-system are safe.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: culvert-no-mirror-pods
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ quote .Release.Namespace }}
    objectSelector:
      matchLabels:
        {{- include "culvert.labels" "server" | nindent 8 }}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status]
        operations: [CREATE, UPDATE]
        scope: Namespaced
  validations:
    - expression: "!has(object.metadata.annotations) || !('kubernetes.io/config.mirror' in object.metadata.annotations)"
      message: a mirror pod may not carry the labels of Culvert's server, since it would receive the traffic of Culvert's Services
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: culvert-no-mirror-pods
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
spec:
  policyName: culvert-no-mirror-pods
  validationActions: [Deny]
{{- end }}
