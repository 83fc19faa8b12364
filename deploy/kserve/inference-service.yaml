apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: colours
spec:
  predictor:
    # KServe spreads requests over replicas without regard to tenants, and a handle is valid on one.
    minReplicas: 1
    maxReplicas: 1
    model:
      runtime: tensorpier
      modelFormat: {name: onnx}
      protocolVersion: v2
      # A folder that holds model.onnx, or VERSION/model.onnx and perhaps a config.pbtxt.
      storageUri: pvc://models/colours
      # KServe routes one port. For gRPC in place of HTTP, add:
      # ports: [{name: h2c, containerPort: 8081, protocol: TCP}]
