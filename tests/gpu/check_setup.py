"""Says in one line why this interpreter cannot use the GPU that is named, before any test or benchmark starts."""

import sys

try:
    import onnxruntime
    import torch

    import tensorpier_server.app  # noqa: F401
except ImportError as failure:
    sys.exit(f"{sys.executable} needs a CUDA build of torch, and the server's dependencies: {failure}")

index = int(sys.argv[1].partition(":")[2] or 0)
if torch.version.cuda is None:
    sys.exit(f"torch {torch.__version__} in {sys.executable} is not a CUDA build")
if index >= torch.cuda.device_count() or not torch.cuda.is_available():
    sys.exit(f"torch finds no usable GPU {index}; its build needs a driver for CUDA {torch.version.cuda}")
print(f"{torch.cuda.get_device_name(index)}, torch {torch.__version__}, onnxruntime {onnxruntime.__version__}")
if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
    print("onnxruntime-gpu is not installed, so ONNX models are skipped")
