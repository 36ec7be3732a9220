{{- include "culvert.tidy" . -}}
{{- if .Values.members.enabled -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: joinrecords.culvert.dev
  labels:
    {{- include "culvert.labels" "server" | nindent 4 }}
  annotations:
    # Without it, used tokens would be good again.
    helm.sh/resource-policy: keep
spec:
  group: culvert.dev
  scope: Cluster
  names:
    kind: JoinRecord
    listKind: JoinRecordList
    plural: joinrecords
    singular: joinrecord
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Member, type: string, jsonPath: .spec.member}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Which member a join token (token-SHA256) or a cluster (cluster-ID) has gone to. Written by Culvert's servers.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [member, id]
              properties:
                member: {type: string, minLength: 1, maxLength: 63, description: The MemberCluster's name.}
                id: {type: string, minLength: 1, maxLength: 63, description: Its spec.id.}
                key: {type: string, maxLength: 64, description: The SHA-256 of the one key that the token may certify.}
{{- end }}
