{{- include "culvert.tidy" . -}}
# The servers watch this, so a change restarts none. One that starts without it links no node.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "culvert.metadata" (list . "culvert-revoked" "config") | nindent 2 }}
data:
  nodes: {{ include "culvert.csv" .Values.certificates.revokedNodes | lower | replace "node/" "" | quote }}
