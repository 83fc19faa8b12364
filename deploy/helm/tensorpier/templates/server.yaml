{{- $name := include "tensorpier.name" . }}
{{- $server := list . "server" }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if .Values.devices.count }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.devices.resource .Values.devices.count)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "tensorpier.labels" $server | nindent 4 }}
data:
  server.toml: | {{- include "tensorpier.config" . | nindent 4 }}
---
# Gives each replica a name. The gateways judge readiness themselves, since DNS is slow to tell.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  labels: {{- include "tensorpier.labels" $server | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tensorpier.selector" $server | nindent 4 }}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
---
{{- $live := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $setsReplicas := or (not .Values.autoscaling.enabled) (dig "metadata" "annotations" "tensorpier/sets-replicas" "" $live) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "tensorpier.labels" $server | nindent 4 }}
  {{- if $setsReplicas }}
  annotations:
    tensorpier/sets-replicas: "true"
  {{- end }}
spec:
  serviceName: {{ $name }}-replicas
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- else if $setsReplicas }}
  # What it has now. Once the chart has set this, an upgrade that left it out would make it 1.
  replicas: {{ $live.spec.replicas }}
  {{- end }}
  # This is for scaling. An update still replaces one replica at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tensorpier.selector" $server | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensorpier.labels" $server | nindent 8 }}
      annotations:
        checksum/config: {{ include "tensorpier.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # A Service named tensorpier-http would otherwise set TENSORPIER_HTTP_PORT, and so on.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ addf .Values.drainDelaySeconds .Values.drainSeconds 5 | ceil | int }}
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      {{- include "tensorpier.spread" $server | nindent 6 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: {{ include "tensorpier.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --config=/etc/tensorpier/config/server.toml
            - --state-dir=/var/lib/tensorpier
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=8001
          {{- with .Values.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 | add1 }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            # Not minReadySeconds, which a node's drain ignores, as may a rollout of Parallel pods.
            initialDelaySeconds: {{ .Values.dnsDelaySeconds }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- include "tensorpier.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/tensorpier/config, readOnly: true}
            - {name: keys, mountPath: /etc/tensorpier/keys, readOnly: true}
            - {name: state, mountPath: /var/lib/tensorpier}
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.models.volume }}
            - {name: models, mountPath: /models, readOnly: true, subPath: {{ quote .Values.models.subPath }}}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
        - name: keys
          secret:
            secretName: {{ include "tensorpier.secretName" . | quote }}
        - name: scratch
          emptyDir:
            sizeLimit: {{ .Values.scratchSize }}
        {{- with deepCopy .Values.models.volume }}
        {{- /* Otherwise fsGroup would change the owner of the models' files. */}}
        {{- with .persistentVolumeClaim }}{{ $_ := set . "readOnly" true }}{{ end }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
  {{- if not .Values.state.persistent }}
        - name: state
          emptyDir: {}
  {{- else }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.state.size }}
  {{- end }}
