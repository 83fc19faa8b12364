"""ONNX Runtime's providers and its I/O binding, in this process. Devices other than the CPU are stood in for."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch

from tensorpier import ElementType, OdlaStatus
from tensorpier_server.backends import cuda_graphs
from tensorpier_server.backends.onnx import binding, providers
from tensorpier_server.devices.torch_driver import TorchDriver
from tensorpier_server.spec.device import CrowdedOutError, FatalDeviceError
from tests.backends.onnx.test_limits import FILL
from tests.support import onnx_models
from tests.support.arrays import floats, random_bits
from tests.support.keyed_server import refusal
from tests.support.onnx_runners import load_model, run
from tests.support.torch_models import TORCH_CPU

NVIDIA = TORCH_CPU._replace(name="nvidia:1", kind="nvidia", torch_device="cuda:1")


@pytest.fixture
def load(tmp_path):
    return lambda built, device=TORCH_CPU: load_model(built, tmp_path, device)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
@pytest.mark.parametrize("element", [each for each in onnx_models.ONNX_TYPES if each is not ElementType.BYTES], ids=str)
def test_every_type_is_bound(load, element, shape):
    stream, array = (
        TorchDriver(TORCH_CPU._replace(threads=torch.get_num_threads())).stream(),
        random_bits(element, shape),
    )
    y = run(load(onnx_models.identity(element)), x=stream.upload(array))["y"]
    assert isinstance(y, torch.Tensor) or element.name.startswith("FP8")
    answer = stream.download(y, np.empty)
    assert (answer.dtype, answer.shape, answer.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_a_bound_result_outlasts_later_runs_and_its_model(load):
    runner, x = load(onnx_models.scale(2)), torch.from_numpy(floats(64, 64))
    first = run(runner, x=x.T)["y"]
    run(runner, x=-x)
    runner.trim()
    del runner
    assert first.equal(2 * x.T)


def test_a_bound_result_of_too_many_dimensions_is_refused(load):
    message = refusal(OdlaStatus.INVALID_PARAM, run, load(FILL), shape=torch.ones(70, dtype=torch.int64))
    assert "70 dimensions" in message


def test_strings_take_the_numpy_path(load):
    assert not load(onnx_models.identity(ElementType.BYTES)).on_device


@pytest.mark.parametrize(
    ("kind", "status", "phrase"),
    [
        ("nvidia", OdlaStatus.DL_ERROR, "CUDAExecutionProvider, but this one has only"),
        ("ascend", OdlaStatus.DL_ERROR, "install onnxruntime-cann"),
        ("kunlun", OdlaStatus.UNSUPPORTED_DEVICE_TYPE, ".pt2"),
    ],
)
def test_a_missing_provider_fails_the_load(load, monkeypatch, kind, status, phrase):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert phrase in refusal(status, load, onnx_models.scale(2), NVIDIA._replace(kind=kind))


@pytest.mark.parametrize("exact", [False, True])
def test_a_provider_that_is_not_granted_fails_the_load(load, monkeypatch, exact, tmp_path):
    def on_the_cpu(path, options, providers, **more):
        asked.extend(providers)
        return real(path, options, providers=["CPUExecutionProvider"], **more)

    real, asked = onnxruntime.InferenceSession, []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    monkeypatch.setattr(binding, "shared_stream", lambda _: SimpleNamespace(cuda_stream=1234))
    device = NVIDIA._replace(exact_fp32=exact)
    assert "which would not start" in refusal(OdlaStatus.DL_ERROR, load, onnx_models.scale(2), device)
    ((name, options),) = asked
    assert (name, options["device_id"], options["user_compute_stream"]) == ("CUDAExecutionProvider", "1", "1234")
    assert options.get("use_tf32") == ("0" if exact else None)
    assert int(options["gpu_mem_limit"]) == NVIDIA.run_memory + (tmp_path / "model.onnx").stat().st_size


def test_a_full_device_is_given_room_once_and_is_not_blamed_on_the_request(load, monkeypatch):
    def full_at_first(*arguments):
        if len(released) < needed:
            raise RuntimeError("Failed to allocate memory for requested buffer of size 4096")
        real(*arguments)

    real, released, needed = onnxruntime.InferenceSession.run_with_iobinding, [], 1
    monkeypatch.setitem(providers._PROVIDERS, "nvidia", providers.provider_for(TORCH_CPU))
    monkeypatch.setattr(cuda_graphs, "make_room", lambda device: released.append(True))
    runner = load(onnx_models.scale(2), NVIDIA._replace(torch_device="cpu"))
    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", full_at_first)
    assert run(runner, x=torch.ones(1, 1))["y"] == 2
    needed = 3
    with pytest.raises(CrowdedOutError, match="the device ran out of memory"):
        run(runner, x=torch.ones(1, 1))


def test_of_the_devices_errors_only_a_sticky_one_is_fatal(load, monkeypatch):
    def failing(*_):
        raise RuntimeError(f"Error in execution: {text} ; GPU=0 ; hostname=here")

    monkeypatch.setitem(providers._PROVIDERS, "nvidia", providers.provider_for(TORCH_CPU))
    runner = load(onnx_models.scale(2), NVIDIA._replace(torch_device="cpu"))
    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", failing)
    text = "CUDA failure 2: out of memory"
    assert "hostname" not in refusal(OdlaStatus.MEM_ERROR, run, runner, x=torch.ones(1, 1))
    text = "CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution on the device"
    assert "cannot use nvidia:1" in refusal(OdlaStatus.DL_ERROR, run, runner, x=torch.ones(1, 1))
    text = "CUDA failure 700: an illegal memory access was encountered"
    with pytest.raises(FatalDeviceError):
        run(runner, x=torch.ones(1, 1))
