{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "tensorpier.name" $ }}
  labels: {{- include "tensorpier.labels" (list $ "server") | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ include "tensorpier.name" $ }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: tensorpier_queue_delay_seconds
        target:
          type: AverageValue
          averageValue: {{ int .queueDelayMilliseconds }}m
  behavior:
    # Delay grows much faster than load, so its ratio to the aim overstates the need. Go a replica at a time.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownAfterSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
{{- end }}
