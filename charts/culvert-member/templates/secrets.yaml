{{- include "member.tidy" . -}}
# The agents fill this with their key, their certificate and the hub's trust bundle.
apiVersion: v1
kind: Secret
metadata:
  {{- include "member.metadata" (list . "") | nindent 2 }}
  annotations:
    # A token joins once, so without this a reinstall would need a new one.
    helm.sh/resource-policy: keep
{{- with .Values.join.token }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "member.metadata" (list $ "-join") | nindent 2 }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
