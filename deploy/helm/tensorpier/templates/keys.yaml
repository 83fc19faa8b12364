{{- if not .Values.keys.existingSecret }}
{{- $name := include "tensorpier.secretName" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tensorpier.labels" (list . "server") | nindent 4 }}
data:
  {{- range without (append (keys .Values.tenants) "admin") "anonymous" | uniq | sortAlpha }}
  {{ quote . }}: {{ get $kept . | default (randAlphaNum 32 | b64enc) | quote }}
  {{- end }}
{{- end }}
