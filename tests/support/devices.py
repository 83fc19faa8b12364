"""The devices that the conformance tests run on. `make test-gpu` names others in TEST_DEVICES."""

import os

import pytest

DEVICES = os.environ.get("TEST_DEVICES", "cpu,torch-cpu").split(",")
TORCH_DEVICES = [device for device in DEVICES if device != "cpu"]


def runs_onnx(device):
    import onnxruntime

    return not device.startswith("nvidia") or "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def require_onnx(device):
    if not runs_onnx(device):
        pytest.skip("needs onnxruntime-gpu")
