apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: colours
  annotations:
    # Knative mode takes no deploymentStrategy. Before KServe 0.16, write RawDeployment.
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    # KServe spreads requests over replicas without regard to tenants, and a handle is valid on one.
    minReplicas: 1
    maxReplicas: 1
    # The old pod stops first, or the new one would wait for a second GPU. With one to spare, or on a CPU, remove
    # this line for rollouts without a gap.
    deploymentStrategy: {type: Recreate}
    model:
      runtime: tensorpier
      modelFormat: {name: onnx}
      protocolVersion: v2
      # A folder that holds model.onnx, or VERSION/model.onnx and perhaps a config.pbtxt.
      storageUri: pvc://models/colours
      # For an NVIDIA GPU, add:
      # image: tensorpier:0.1.0-nvidia
      # resources: {requests: {cpu: "4", memory: 16Gi}, limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}}
      # KServe routes one port. For gRPC in place of HTTP, add:
      # ports: [{name: h2c, containerPort: 8081, protocol: TCP}]
