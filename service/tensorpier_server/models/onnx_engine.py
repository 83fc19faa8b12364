"""Runs an ONNX model on ONNX Runtime. Only the worker imports this."""

import contextlib
import ctypes
import logging
import re
import threading
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, TooLargeError
from tensorpier.protocol.tensors import Array
from tensorpier_server.models import onnx_strings
from tensorpier_server.models.onnx_providers import index_of, provider_for
from tensorpier_server.models.signature import FREE, Signature, TensorSpec
from tensorpier_server.targets import CrowdedOutError, Device, DeviceTensors, FatalDeviceError, Scope, Tensors

_ELEMENTS = {
    "bool": ElementType.BOOL,
    "int8": ElementType.INT8,
    "int16": ElementType.INT16,
    "int32": ElementType.INT32,
    "int64": ElementType.INT64,
    "uint8": ElementType.UINT8,
    "uint16": ElementType.UINT16,
    "uint32": ElementType.UINT32,
    "uint64": ElementType.UINT64,
    "float16": ElementType.FP16,
    "bfloat16": ElementType.BF16,
    "float": ElementType.FP32,
    "double": ElementType.FP64,
    "string": ElementType.BYTES,
    "float8e4m3fn": ElementType.FP8E4M3,
    "float8e5m2": ElementType.FP8E5M2,
}
# ONNX Runtime takes and gives these only as OrtValues.
_NOT_IN_NUMPY = {
    ElementType.BF16: onnx.TensorProto.BFLOAT16,
    ElementType.FP8E4M3: onnx.TensorProto.FLOAT8E4M3FN,
    ElementType.FP8E5M2: onnx.TensorProto.FLOAT8E5M2,
}
_TYPE = re.compile(r"(?P<optional>optional\()?(?P<sequence>seq\()?tensor\((?P<element>\w+)\)+")
_RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(kind for kind in vars(native).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)
_PREAMBLE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |^Error in execution: ")
_OUT_OF_MEMORY = re.compile(r"Failed to allocate memory|bad_alloc")
_DEVICE_FULL = re.compile(r"out of memory|ALLOC_FAILED|ACL_ERROR_RT_MEMORY_ALLOCATION")
# CUDA's errors from 700 to 719 that last until the process ends. With I/O binding, the text is all that there is.
_POISONED = re.compile(
    r"CUDA (failure|error)\W+(70[02]|71[04-9])\b|cudaError(Assert|Illegal|LaunchFailure)|device-side assert"
)
_OVER_THE_ARENA = re.compile(r"Available memory of \d+ is smaller than requested bytes of (\d+)")
_GROW_AS_REQUESTED = 1  # an arena that grows by powers of two never gives its first region back
_LOG_ONLY_FATAL = 4  # failures reach the caller; they are not the operator's concern

_registering = threading.Lock()
_sizes_loading: list[int] = []

log = logging.getLogger(__name__)


class OnnxRunner:
    def __init__(self, path: Path, size: int, device: Device, scalars: Container[str]) -> None:
        """`scalars` names the tensors of rank 0, which ONNX Runtime reports just like those of unknown rank."""
        self.provider = provider = provider_for(device)
        provider.require_installed(device, onnxruntime.get_available_providers())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = device.threads
        options.log_severity_level = _LOG_ONLY_FATAL
        # Threads that spin on between runs would take the cores that the server and its clients need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # It would keep a pattern for every shape that it ever saw.
        options.enable_mem_pattern = False
        self._run_memory = device.run_memory
        self._is_accelerator = device.is_accelerator
        try:
            with _limited_arena(options, size, device.run_memory):
                self._session = onnxruntime.InferenceSession(
                    path,
                    options,
                    providers=[(provider.name, provider.options_for(device, size))],
                    enable_fallback=False,
                )
            self.signature = Signature(
                {value.name: _spec(value, scalars, is_input=True) for value in self._session.get_inputs()},
                {value.name: _spec(value, scalars, is_input=False) for value in self._session.get_outputs()},
            )
        except UnicodeDecodeError:
            raise Cause.BAD_REQUEST.error("it is corrupt: a name in it is not UTF-8") from None
        except _RUNTIME_ERRORS as failure:
            raise self._translate(failure) from None
        provider.require_granted(device, self._session.get_providers())
        if device.is_accelerator:
            log.info("%s runs on %s with %s", path, device.name, provider.name)
        self._session.disable_fallback()
        self._arenas = "cpu:0" + f";gpu:{index_of(device)}" * (provider.binds_to == "cuda")
        specs = [*self.signature.inputs.values(), *self.signature.outputs.values()]
        self._plain = not any(
            spec.element in _NOT_IN_NUMPY or spec.element is ElementType.BYTES or spec.sequence or spec.optional
            for spec in specs
        )
        self._gives_ort_values = any(spec.element in _NOT_IN_NUMPY for spec in self.signature.outputs.values())
        if self._gives_ort_values and any(spec.element is ElementType.BYTES or spec.sequence for spec in specs):
            raise Cause.BAD_DTYPE.error("a model with BF16 or FP8 outputs cannot also have strings or sequences")
        only_numbers = not any(spec.element is ElementType.BYTES or spec.sequence or spec.optional for spec in specs)
        self.on_device = only_numbers and device.torch_device is not None and provider.binds_to is not None
        self._bound = None
        if self.on_device:
            from tensorpier_server.models.onnx_binding import BoundSession

            self._bound = BoundSession(self._session, self.signature, provider, device, _copy_out)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        run = self._run if self._bound is None else self._bound.run
        options = onnxruntime.RunOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        scope.interrupt.on_request(lambda: setattr(options, "terminate", True))
        try:
            try:
                return run(inputs, outputs, options)
            except _RUNTIME_ERRORS as failure:
                if not _OVER_THE_ARENA.search(str(failure)):
                    raise
            self.trim()  # the arena may have been full of idle regions of other sizes
            return run(inputs, outputs, options)
        except UnicodeDecodeError:
            raise Cause.BAD_REQUEST.error(
                "the model made a string that is not UTF-8, which ONNX Runtime cannot hand over, even as binary data"
            ) from None
        except native.EPFail as failure:
            raise FatalDeviceError(failure) from None
        except _RUNTIME_ERRORS as failure:
            raise self._translate(failure) from None

    def trim(self) -> None:
        """An arena shrinks only at the end of a run, so this starts one that stops before its first node."""
        options = onnxruntime.RunOptions()
        options.log_severity_level, options.terminate = _LOG_ONLY_FATAL, True
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arenas)
        with contextlib.suppress(MemoryError, ValueError, *_RUNTIME_ERRORS):
            blanks = {name: _blank(spec) for name, spec in self.signature.inputs.items()}
            self._run(blanks, tuple(self.signature.outputs), options)

    def _run(self, inputs: Tensors, outputs: tuple[str, ...], options: Any) -> Tensors:
        if self._plain:
            return dict(zip(outputs, self._session.run(outputs, inputs, options), strict=True))
        return self._run_converting(inputs, outputs, options)

    def _run_converting(self, inputs: Tensors, outputs: tuple[str, ...], options: Any) -> Tensors:
        feed = {name: self._to_runtime(name, array) for name, array in inputs.items()}
        if self._gives_ort_values:
            values = self._session.run_with_ort_values(outputs, feed, options)
            return {
                name: _copy_out(value, self.signature.outputs[name].element)
                for name, value in zip(outputs, values, strict=True)
                if value.has_value()
            }
        tensors: Tensors = {}
        for name, value in zip(outputs, self._session.run(outputs, feed, options), strict=True):
            if isinstance(value, list):
                tensors.update({f"{name}.{index}": onnx_strings.to_bytes(item) for index, item in enumerate(value)})
            elif value is not None:
                tensors[name] = onnx_strings.to_bytes(value)
        return tensors

    def _to_runtime(self, name: str, array: Array) -> Any:
        element = self.signature.inputs[name].element
        if element is ElementType.BYTES:
            return onnx_strings.to_text(array)
        if element in _NOT_IN_NUMPY:
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _NOT_IN_NUMPY[element])
        return onnxruntime.OrtValue.ortvalue_from_numpy(array) if self._gives_ort_values else array

    def _translate(self, failure: Exception) -> OdlaError | FatalDeviceError:
        text = _PREAMBLE.sub("", str(failure)).strip()
        if refused := _OVER_THE_ARENA.search(text):
            kind = TooLargeError if int(refused[1]) > self._run_memory else CrowdedOutError
            message = f"the run asked for {refused[1]} more bytes, and may take {self._run_memory} in all (run_memory)"
            return kind(Cause.TOO_LARGE, message)
        # A message can quote a tenant's names and strings, so it is believed only where there is such a device.
        if self._is_accelerator and _POISONED.search(text):
            return FatalDeviceError(text)
        if self._is_accelerator and _DEVICE_FULL.search(text):
            return CrowdedOutError(Cause.TOO_LARGE, "the device ran out of memory for this request")
        if _OUT_OF_MEMORY.search(text):
            return Cause.TOO_LARGE.error(text)
        if isinstance(failure, native.NotImplemented):
            return Cause.NOT_OFFERED.error(text)
        return Cause.BAD_REQUEST.error(text)


@contextlib.contextmanager
def _limited_arena(options: Any, size: int, run_memory: int) -> Iterator[None]:
    """Only a registered arena takes a limit, and a session keeps the one that was registered last as it loaded.

    Packed weights count against the limit, so it allows for every model that may end up in this arena.
    """
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    options.add_session_config_entry("session.use_env_allocators", "1")
    with _registering:
        _sizes_loading.append(size)
        config = {"max_mem": run_memory + sum(_sizes_loading), "arena_extend_strategy": _GROW_AS_REQUESTED}
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg(config))
    try:
        yield
    finally:
        _sizes_loading.remove(size)


def _blank(spec: TensorSpec) -> Array:
    shape = [max(size, 0) for size in spec.dims()]
    if spec.element is ElementType.BYTES:
        return np.full(shape, b"", np.object_)
    return np.zeros(shape, spec.element.dtype)


def _spec(value: Any, scalars: Container[str], is_input: bool) -> TensorSpec:
    match = _TYPE.fullmatch(value.type)
    if match is None or match["element"] not in _ELEMENTS or (is_input and match["sequence"]):
        role = "input" if is_input else "output"
        hint = "; for a scikit-learn model, export with zipmap=False" if "map(" in value.type else ""
        raise Cause.BAD_DTYPE.error(f"{role} {value.name!r} is a {value.type}, which cannot cross the wire{hint}")
    shape = tuple(size if isinstance(size, int) and size >= 0 else FREE for size in value.shape)
    known_rank = bool(shape) or value.name in scalars
    return TensorSpec(
        value.name,
        _ELEMENTS[match["element"]],
        shape if known_rank else None,
        optional=bool(match["optional"]),
        sequence=bool(match["sequence"]),
    )


def _copy_out(value: Any, element: ElementType) -> Array:
    array = np.empty(value.shape(), element.dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
