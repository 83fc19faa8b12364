{{/* Short enough for every suffix, and for the label that a StatefulSet makes of it. */}}
{{- define "tensorpier.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tensorpier" .Release.Name) (contains "tensorpier" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* These two take the chart's context and a component: "server" or "gateway". */}}
{{- define "tensorpier.selector" -}}
app.kubernetes.io/name: tensorpier
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tensorpier.labels" -}}
{{ include "tensorpier.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "tensorpier.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "tensorpier.selector" . | nindent 8 }}
{{- end }}

{{- define "tensorpier.secretName" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" (include "tensorpier.name" .)) }}
{{- end }}

{{- define "tensorpier.image" -}}
{{- $suffix := ternary "-nvidia" "" (and (gt (int .Values.devices.count) 0) (eq .Values.devices.type "nvidia")) -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion $suffix) }}
{{- end }}

{{- define "tensorpier.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* The server's config file. It names the files of the keys, and holds none. */}}
{{- define "tensorpier.config" -}}
{{- $tenants := dict "admin" (dict "admin" true "upload" true) -}}
{{- range $name, $table := .Values.tenants -}}
  {{- $_ := set $tenants $name (mergeOverwrite (get $tenants $name | default dict) (deepCopy ($table | default dict))) -}}
{{- end -}}
{{- range $name, $table := omit $tenants "anonymous" -}}
  {{- $_ := set $table "key_file" (printf "/etc/tensorpier/keys/%s" $name) -}}
{{- end -}}
{{- $devices := list -}}
{{- range until (int .Values.devices.count) -}}
  {{- $devices = append $devices (printf "%s:%d" $.Values.devices.type .) -}}
{{- end -}}
{{- $config := dict "tenants" $tenants "device" ($devices | default (list "cpu")) -}}
{{- $_ := set $config "model" .Values.models.sources -}}
{{- $_ = set $config "example" .Values.models.example -}}
{{- $_ = set $config "drain_seconds" .Values.drainSeconds -}}
{{- $_ = set $config "drain_delay_seconds" .Values.drainDelaySeconds -}}
{{- if .Values.models.volume -}}
  {{- $_ = set $config "models" "/models" -}}
{{- end -}}
{{ mergeOverwrite $config .Values.settings | toToml }}
{{- end }}

{{/* The gateway's rules, with a line for each replica that there can be. A pod keeps its name, and so its tenants. */}}
{{- define "tensorpier.gatewayConfig" -}}
{{- $name := include "tensorpier.name" . -}}
{{- $domain := printf "%s-replicas.%s.svc.%s" $name .Release.Namespace .Values.clusterDomain -}}
{{- $most := max .Values.autoscaling.maxReplicas .Values.replicaCount | int -}}
{{ .Files.Get "files/haproxy.cfg" | splitList "# The replicas." | first }}
resolvers cluster
    parse-resolv-conf
    hold nx 5s
    # An outage of DNS must not take the replicas away.
    hold timeout 1h
    hold refused 1h
    hold other 1h

backend http
{{- range until $most }}
    server {{ $name }}-{{ . }} {{ $name }}-{{ . }}.{{ $domain }}:8000 id {{ add1 . }} resolvers cluster init-addr none check
{{- end }}

backend grpc
{{- range until $most }}
    server {{ $name }}-{{ . }} {{ $name }}-{{ . }}.{{ $domain }}:8001 id {{ add1 . }} resolvers cluster init-addr none proto h2 track http/{{ $name }}-{{ . }}
{{- end }}
{{ end }}
