"""Says in one line why this interpreter cannot use the GPU that is named, before any test or benchmark starts."""

import sys

try:
    import onnxruntime
    import torch
except ImportError as failure:
    sys.exit(f"{sys.executable} needs CUDA builds of torch and onnxruntime-gpu: {failure}")

index = int(sys.argv[1].partition(":")[2] or 0)
if torch.version.cuda is None:
    sys.exit(f"torch {torch.__version__} in {sys.executable} is not a CUDA build")
if index >= torch.cuda.device_count() or not torch.cuda.is_available():
    sys.exit(f"torch finds no usable GPU {index}; its build needs a driver for CUDA {torch.version.cuda}")
if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
    sys.exit(f"{sys.executable} needs onnxruntime-gpu in place of onnxruntime")
print(f"{torch.cuda.get_device_name(index)}, torch {torch.__version__}, onnxruntime {onnxruntime.__version__}")
