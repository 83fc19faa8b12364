{{- if .Values.podDisruptionBudget.enabled }}
{{- range $component := list "server" "gateway" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tensorpier.name" $ }}-{{ $component }}
  labels: {{- include "tensorpier.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "tensorpier.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
