"""What one of ONNX Runtime's exceptions means. Its classes say little, so this mostly reads its text."""

import re

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from tensorpier.protocol.errors import Cause, OdlaError, TooLargeError
from tensorpier_server.spec.device import CrowdedOutError, Device, FatalDeviceError

# Its own classes share no base. The last two built-in ones are numpy's, over a result or a file of weights.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    OSError,
    *(kind for kind in vars(native).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)

_PREAMBLE = re.compile(
    r"^.{,60}: Load model from .*? failed:|\[ONNXRuntimeError\] : \d+ : \w+ : |^Error in execution: "
)
_FAILED_NODE = re.compile(r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ")
# A place in its source, and the condition if it is an assertion's. A path comes with a function's whole signature,
# and a file's bare name with the function's.
_SOURCE_LINE = re.compile(
    r"(?<!\S)(\S*/)?[^\s/]+\.(?:cc|cpp|cuh?|h):\d+ "
    r"(?:.*? was false\. ?|(?(1).*?\)(?: const)?(?:::<lambda\(.*?\)>)*(?: \[with .*?\])?|\S+) )"
)
_REUSED_BUFFER = re.compile(r"Shape mismatch attempting to re-use buffer\. (\S+) != (\S+)\. .*")
_BROADCAST = re.compile(r"Attempting to broadcast an axis by a dimension other than 1\. (\d+) by (\d+)")
_OVER_THE_ARENA = re.compile(r"Available memory of \d+ is smaller than requested bytes of (\d+)")
_OUT_OF_MEMORY = re.compile(r"Failed to allocate memory|bad_alloc")
_OVERFLOW = re.compile(r"storage size overflowed|SafeIntOnOverflow")
_TOO_NEW = {
    "IR version": re.compile(r"Unsupported model IR version: (\d+), max supported IR version: (\d+)"),
    "opset": re.compile(r"Opset (\d+) is under development .* is till opset (\d+)"),
}
# The last is an arena's, when it is within its limit and the device refuses it more.
_DEVICE_FULL = re.compile(
    r"out of memory|ALLOC_FAILED|ACL_ERROR_RT_MEMORY_ALLOCATION|Failed to allocate memory for requested buffer"
)
# CUDA's errors from 700 to 719 that last until the process ends. With I/O binding, the text is all that there is.
_POISONED = re.compile(
    r"CUDA (failure|error)\W+(70[02]|71[04-9])\b|cudaError(Assert|Illegal|LaunchFailure)|device-side assert"
)
# The build does not suit the driver or the card, or one of the vendor's libraries is missing.
_UNSUITED = re.compile(
    r"CUDA (failure|error)\W+(3[45]|100|209|222|80[2-4])\b|cudaError(NoKernelImage|UnsupportedPtx)"
    r"|Failed to load (shared )?library|CUDNN_STATUS_SUBLIBRARY"
)


def is_over_the_arena(failure: Exception) -> bool:
    return _OVER_THE_ARENA.search(str(failure)) is not None


def is_device_full(failure: Exception, device: Device) -> bool:
    return device.is_accelerator and _DEVICE_FULL.search(str(failure)) is not None


def of_a_load(failure: Exception, device: Device) -> OdlaError | FatalDeviceError:
    if isinstance(failure, UnicodeDecodeError):
        return Cause.BAD_REQUEST.error("it is corrupt: a name in it is not UTF-8")
    for what, pattern in _TOO_NEW.items():
        if found := pattern.search(str(failure)):
            return Cause.BAD_REQUEST.error(
                f"it has {what} {found[1]}, and ONNX Runtime {onnxruntime.__version__} reads up to {found[2]}; "
                f"export it with a lower {what}"
            )
    return _of_either(failure, device)


def of_a_run(failure: Exception, device: Device) -> OdlaError | FatalDeviceError:
    if isinstance(failure, UnicodeDecodeError):
        return Cause.BAD_REQUEST.error(
            "the model made a string that is not UTF-8, which ONNX Runtime cannot hand over, even as binary data"
        )
    if isinstance(failure, native.EPFail):
        return FatalDeviceError(failure)
    return _of_either(failure, device)


def _of_either(failure: Exception, device: Device) -> OdlaError | FatalDeviceError:
    text = _PREAMBLE.sub("", str(failure)).strip()
    if refused := _OVER_THE_ARENA.search(text):
        kind = TooLargeError if int(refused[1]) > device.run_memory else CrowdedOutError
        message = f"the run asked for {refused[1]} more bytes, and may take {device.run_memory} in all (run_memory)"
        return kind(Cause.TOO_LARGE, message)
    # A message can quote a tenant's names and strings, so it is believed only where there is such a device.
    if device.is_accelerator:
        if _POISONED.search(text):
            return FatalDeviceError(text)
        if _DEVICE_FULL.search(text):
            return CrowdedOutError(Cause.TOO_LARGE, "the device ran out of memory for this request")
        if _UNSUITED.search(text):
            return Cause.LIBRARY_FAILED.error(f"this build of ONNX Runtime cannot use {device.name}: {text}")
    if _OUT_OF_MEMORY.search(text):
        return Cause.TOO_LARGE.error(text)
    if _OVERFLOW.search(text):
        return Cause.TOO_LARGE.error("the model asked for a tensor whose size overflows 64 bits")
    cause = Cause.NOT_OFFERED if isinstance(failure, native.NotImplemented) else Cause.BAD_REQUEST
    return cause.error(_without_source(text))


def _without_source(text: str) -> str:
    """The node and the reason, without the C++ around them."""
    text = _FAILED_NODE.sub(lambda found: f"the {found[1]} node '{found[2]}' failed: ".replace(" '' ", " "), text)
    text = _BROADCAST.sub(r"it cannot combine an axis of length \1 with one of length \2", text)
    text = _REUSED_BUFFER.sub(r"two tensors that the model declares alike have the shapes \1 and \2", text)
    text = " ".join(_SOURCE_LINE.sub("", text).split())
    return f"{text} it does not take these shapes or values" if text.endswith("failed:") else text
