image:
  # No image is published. Build the Dockerfile, and push it to your registry.
  repository: tensorpier
  # By default the chart's appVersion, with "-nvidia" after it if NVIDIA devices are requested.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Unused while autoscaling is on.
replicaCount: 2

# Accelerators for each replica. With none, it runs on the CPU.
devices:
  count: 0
  # The server's name for their type, and the device plugin's.
  type: nvidia
  resource: nvidia.com/gpu

# The server takes its threads from a CPU limit, and its memory budgets on the CPU from the memory limit.
# An accelerator needs more memory than this: a put tensor keeps a copy on the host.
resources:
  requests:
    cpu: 2
    memory: 4Gi
  limits:
    cpu: 2
    memory: 4Gi

models:
  # Any volume source, mounted read-only as the folder of models: {persistentVolumeClaim: {claimName: models}}
  volume: {}
  subPath: ""
  # Models by name: {minilm: "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"}
  sources: {}
  # Also serve the example model, "colours".
  example: true

# Each tenant's table of the config file, without its key: {search: {weight: 3, memory: 2GiB}}
# There is always one more, "admin".
tenants: {}

keys:
  # A Secret with an entry "admin", and one named after each tenant.
  # Without it the chart makes one with random keys, and keeps them across upgrades.
  existingSecret: ""

# More settings of the server's config file: {max_run_seconds: 30}
settings:
  log_format: json
  # A pod that cannot load one of models.sources tries again, and holds up a rollout.
  require_named_models: true

# For the server's container, such as HF_TOKEN.
env: []
envFrom: []

# Each replica's state_dir: uploads, an admin's loads, usage, and a copy of each model that it has loaded.
state:
  # With false it is an emptyDir, which ends with the pod.
  persistent: true
  size: 20Gi
  # By default the cluster's.
  storageClassName: ""

# Room in /tmp for hf:// models.
scratchSize: 10Gi

# How long a replica may take to download and load its models.
startupSeconds: 900
# After SIGTERM a replica serves for this long, while the gateways turn away from it.
drainDelaySeconds: 3
# Then what it has accepted may take this long.
drainSeconds: 25
# How long the cluster's DNS may take to tell the gateways a new pod's address. The pod serves as soon as they know it,
# but counts as ready only after this, so that a rollout or a node's drain does not take the next one too soon.
dnsDelaySeconds: 40

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# It needs the metric that deploy/prometheus/adapter-values.yaml defines.
autoscaling:
  enabled: false
  minReplicas: 2
  # The gateways know of this many, or of replicaCount if that is more, also while autoscaling is off.
  maxReplicas: 8
  # The mean wait for the device to aim at.
  queueDelayMilliseconds: 100
  # Each change moves tenants, who then lose their handles.
  scaleDownAfterSeconds: 900

# For the Prometheus operator. It scrapes each replica with the admin's key.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 8001
  annotations: {}

gateway:
  image: docker.io/library/haproxy:2.6
  replicaCount: 2
  # A Secret of type kubernetes.io/tls, which puts both front ends on TLS.
  tlsSecret: ""
  resources:
    requests:
      cpu: 250m
      memory: 128Mi
    limits:
      memory: 1Gi
  nodeSelector: {}
  tolerations: []

clusterDomain: cluster.local
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
