{{- include "culvert.validateSyntax" . }}
{{- include "culvert.validateCombinations" . }}
