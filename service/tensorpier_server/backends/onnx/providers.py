"""The ONNX Runtime execution provider of each type of device."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier_server.spec.device import Device


class Provider(NamedTuple):
    """An execution provider: where it comes from, how it is set up, and how tensors reach it."""

    name: str
    package: str
    binds_to: str | None = None  # I/O binding's name for the device's memory; None leaves the copies to ONNX Runtime
    shares_outputs: bool = False  # torch can take a result where it lies, through DLPack
    limit_option: str | None = None  # which bounds its arena
    options: tuple[tuple[str, str], ...] = ()
    exact_options: tuple[tuple[str, str], ...] = ()  # under `exact_fp32`
    convolution_options: tuple[tuple[str, str], ...] = ()  # faster for convolutions, and used once self-checked
    takes_stream: bool = False  # it can queue its work on a stream of torch's, and capture CUDA graphs there

    def options_for(self, device: Device, size: int) -> dict[str, str]:
        if not device.is_accelerator:
            return {}
        options = {"device_id": str(index_of(device)), **dict(self.options)}
        if device.exact_fp32:
            options.update(self.exact_options)
        if self.limit_option is not None:
            options |= {self.limit_option: str(device.run_memory + size), "arena_extend_strategy": "kSameAsRequested"}
        return options

    def require_installed(self, device: Device, installed: Sequence[str]) -> None:
        if self.name not in installed:
            raise Cause.LIBRARY_FAILED.error(
                f"{device.name} needs ONNX Runtime's {self.name}, but this one has only {', '.join(installed)}; "
                f"uninstall onnxruntime, and install {self.package}"
            )

    def require_granted(self, device: Device, granted: Sequence[str]) -> None:
        """ONNX Runtime only warns when a provider's libraries will not load, and carries on with the CPU."""
        if granted[0] != self.name:
            raise Cause.LIBRARY_FAILED.error(
                f"{device.name} needs ONNX Runtime's {self.name}, which would not start; the server's log says why. "
                f"Install {self.package} for the release of the vendor's libraries that torch uses"
            )


# By default CANN computes in FP16 wherever it can, and writes each compiled model into the working folder.
_CANN_OPTIONS = (("precision_mode", "allow_fp32_to_fp16"), ("dump_om_model", "0"))
_VENDORS_BUILD = "the vendor's build of it"
_LIKE_CUDA = Provider("CUDAExecutionProvider", _VENDORS_BUILD, "cuda", True, "gpu_mem_limit")
_NVIDIA = _LIKE_CUDA._replace(
    package="onnxruntime-gpu",
    options=(("cudnn_conv_algo_search", "HEURISTIC"),),  # an exhaustive one stalls the device at each new shape
    exact_options=(("use_tf32", "0"),),
    convolution_options=(("prefer_nhwc", "1"),),
    takes_stream=True,
)

_PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", "onnxruntime", "cpu", True),
    "nvidia": _NVIDIA,
    "ascend": Provider("CANNExecutionProvider", "onnxruntime-cann", "cann", False, "npu_mem_limit", _CANN_OPTIONS),
    "metax": Provider("MACAExecutionProvider", _VENDORS_BUILD),
    "moore": Provider("MUSAExecutionProvider", _VENDORS_BUILD),
    "hygon": Provider("ROCMExecutionProvider", _VENDORS_BUILD),
    "iluvatar": _LIKE_CUDA,
    "qy": _LIKE_CUDA,
    "ali": _LIKE_CUDA,
}


def provider_for(device: Device) -> Provider:
    if device.kind not in _PROVIDERS:
        raise Cause.UNSUPPORTED_DEVICE.error(
            f"ONNX Runtime has no execution provider for {device.kind} devices; serve the model as a .pt2 file"
        )
    return _PROVIDERS[device.kind]


def index_of(device: Device) -> int:
    return int((device.torch_device or "").partition(":")[2] or 0)
