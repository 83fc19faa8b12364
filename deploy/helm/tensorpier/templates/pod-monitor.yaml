{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tensorpier.name" . }}
  labels:
    {{- include "tensorpier.labels" (list . "server") | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "tensorpier.selector" (list . "server") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      authorization:
        credentials:
          name: {{ include "tensorpier.secretName" . | quote }}
          key: admin
{{- end }}
