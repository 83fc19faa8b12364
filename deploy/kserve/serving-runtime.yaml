# Set the image to the one that you pushed. KServe leaves authentication to its ingress, so callers need no key.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tensorpier
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  # An InferenceService asks for this runtime by name, so that it takes over none of KServe's own.
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: tensorpier:0.1.0
      args:
        # KServe fills in the InferenceService's name, and puts what storageUri holds in this folder.
        - "--model={{.Name}}=/mnt/models"
        - --require-named-models
        - --host=0.0.0.0
        - --http-port=8080
        - --grpc-port=8081
        - --allow-anonymous
        - --open-metrics
        - --log-format=json
        # Together within a pod's usual 30 s.
        - --drain-delay-seconds=5
        - --drain-seconds=20
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: state, mountPath: /var/lib/tensorpier}
        - {name: scratch, mountPath: /tmp}
  volumes:
    - name: state
      emptyDir: {}
    - name: scratch
      emptyDir: {}
