{{/* edgeSelector as a JSON list, of which an edge node matches any. */}}
{{- define "culvert.edgeSelectors" -}}
{{- kindIs "slice" .Values.edgeSelector | ternary .Values.edgeSelector (list .Values.edgeSelector) | toJson }}
{{- end }}

{{/*
Parses one selector into a JSON list of node selector requirements, so that one
value tells the server which nodes are edge and the scheduler where agents go.
*/}}
{{- define "culvert.edgeRequirements" -}}
{{- $name := `[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?` }}
{{- $key := printf `(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*/)?%s` $name }}
{{- $term := printf ` *(?:! *%[1]s|%[1]s(?: *(?:==?|!=) *(?:%[2]s)?| +(?:in|notin) *\( *%[2]s(?: *, *%[2]s)* *\))?) *` $key $name }}
{{- if not (regexMatch (printf `^%[1]s(?:,%[1]s)*$` $term) .) }}
  {{- fail (printf "edgeSelector: %q is not a label selector; want terms like key=value, key!=value, key, !key, key in (a,b) or key notin (a,b), joined by commas" .) }}
{{- end }}
{{- $requirements := list }}
{{- range regexFindAll `[^,(]+(?:\([^)]*\) *)?` . -1 }}
  {{- $requirement := dict "key" (regexFind $key .) }}
  {{- if contains "(" . }}
    {{- $_ := set $requirement "operator" (regexMatch ` notin *\(` . | ternary "NotIn" "In") }}
    {{- $_ := set $requirement "values" (regexFindAll $name (splitList "(" . | last) -1) }}
  {{- else if contains "=" . }}
    {{- $_ := set $requirement "operator" (contains "!=" . | ternary "NotIn" "In") }}
    {{- $_ := set $requirement "values" (splitList "=" . | last | trim | list) }}
  {{- else }}
    {{- $_ := set $requirement "operator" (contains "!" . | ternary "DoesNotExist" "Exists") }}
  {{- end }}
  {{- $requirements = append $requirements $requirement }}
{{- end }}
{{- toJson $requirements }}
{{- end }}

{{/* Node selector terms for the agents: every requirement of some selector holds, and no other agent is meant. */}}
{{- define "culvert.agentNodes" -}}
{{- $others := list }}
{{- if .Values.agent.allowExternal }}{{ $others = append $others "external" }}{{ end }}
{{- if .Values.konnectivity.tlsSecret }}{{ $others = append $others "konnectivity" }}{{ end }}
{{- $terms := list }}
{{- range include "culvert.edgeSelectors" . | fromJsonArray }}
  {{- $requirements := include "culvert.edgeRequirements" . | fromJsonArray }}
  {{- with $others }}
    {{- $requirements = append $requirements (dict "key" "culvert.dev/agent" "operator" "NotIn" "values" .) }}
  {{- end }}
  {{- $terms = append $terms (dict "matchExpressions" $requirements) }}
{{- end }}
{{- toYaml $terms }}
{{- end }}

{{/*
Node selector terms for the server: some requirement of each selector fails, so
its token, which reads the CA's key, never lands on an edge node. A kubelet can
drop its own edge label, but cannot give itself the control-plane role.
*/}}
{{- define "culvert.serverNodes" -}}
{{- $opposite := dict "In" "NotIn" "NotIn" "In" "Exists" "DoesNotExist" "DoesNotExist" "Exists" }}
{{- $role := list }}
{{- if not .Values.server.nodeSelector }}
  {{- $role = dict "key" "node-role.kubernetes.io/control-plane" "operator" "Exists" | list }}
{{- end }}
{{- $terms := dict "matchExpressions" $role | list }}
{{- range include "culvert.edgeSelectors" . | fromJsonArray }}
  {{- $longer := list }}
  {{- range include "culvert.edgeRequirements" . | fromJsonArray }}
    {{- $negated := set . "operator" (get $opposite .operator) }}
    {{- range $terms }}
      {{- $longer = append $longer (dict "matchExpressions" (append .matchExpressions $negated | uniq)) }}
    {{- end }}
  {{- end }}
  {{- $terms = $longer }}
{{- end }}
{{- toYaml $terms }}
{{- end }}
