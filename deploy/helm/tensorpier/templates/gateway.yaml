{{- $name := include "tensorpier.name" . }}
{{- $gateway := list . "gateway" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "tensorpier.labels" $gateway | nindent 4 }}
data:
  haproxy.cfg: | {{- include "tensorpier.gatewayConfig" . | nindent 4 }}
---
# What clients call.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tensorpier.labels" $gateway | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tensorpier.selector" $gateway | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "tensorpier.labels" $gateway | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicaCount }}
  selector:
    matchLabels: {{- include "tensorpier.selector" $gateway | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensorpier.labels" $gateway | nindent 8 }}
      annotations:
        checksum/config: {{ include "tensorpier.gatewayConfig" . | sha256sum | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before it stops, and its hard-stop-after.
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsUser: 99
        runAsGroup: 99
      {{- include "tensorpier.spread" $gateway | nindent 6 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- range $field := list "nodeSelector" "tolerations" }}
      {{- with get $.Values.gateway $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: gateway
          # Its stop signal, SIGUSR1, lets requests finish.
          image: {{ .Values.gateway.image | quote }}
          command: [haproxy, -W, -db, -f, /etc/gateway/config/haproxy.cfg]
          env:
            - {name: GATEWAY_HEALTH, value: ":8404"}
            {{- if .Values.gateway.tlsSecret }}
            - {name: GATEWAY_TLS_PEM, value: /etc/gateway/tls/tls.pem}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: health, containerPort: 8404}
          readinessProbe:
            httpGet: {path: /healthy, port: health}
            # Until it has looked at every replica, it might send a tenant to the wrong one.
            initialDelaySeconds: 5
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthy, port: health}
            initialDelaySeconds: 10
          lifecycle:
            # The Service sends it new connections for a moment yet.
            preStop:
              exec:
                command: [sleep, "5"]
          resources: {{- toYaml .Values.gateway.resources | nindent 12 }}
          securityContext: {{- include "tensorpier.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/gateway/config, readOnly: true}
            {{- if .Values.gateway.tlsSecret }}
            - {name: tls, mountPath: /etc/gateway/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}-gateway
        {{- with .Values.gateway.tlsSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            # HAProxy looks for the key under this name.
            items:
              - {key: tls.crt, path: tls.pem}
              - {key: tls.key, path: tls.pem.key}
        {{- end }}
