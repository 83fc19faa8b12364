"""Runs an ONNX model on ONNX Runtime. Only the worker imports this."""

import contextlib
import ctypes
import logging
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.backends.onnx import errors, strings
from tensorpier_server.backends.onnx.arenas import Arenas
from tensorpier_server.backends.onnx.errors import RUNTIME_ERRORS
from tensorpier_server.backends.onnx.providers import index_of, provider_for
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec
from tensorpier_server.spec.tensors import DeviceTensors, Tensors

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
_LOG_ONLY_FATAL = 4  # failures reach the caller; they are not the operator's concern

_cpu_arenas = Arenas()

log = logging.getLogger(__name__)


class OnnxRunner:
    def __init__(self, path: Path, weights: Sequence[str], size: int, device: Device, scalars: Container[str]) -> None:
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
        # Otherwise a name that ends in .ort would bring in another parser, for a format that nothing has checked.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        self._device = device
        try:
            with _cpu_arenas.for_a_load(options, size, device.run_memory), _linked_weights(options, path, weights):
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
        except RUNTIME_ERRORS as failure:
            raise errors.of_a_load(failure, device) from None
        provider.require_granted(device, self._session.get_providers())
        if device.is_accelerator:
            log.info("%s runs on %s with %s", path, device.name, provider.name)
        self._session.disable_fallback()  # older releases ignore `enable_fallback`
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
        self.on_device = only_numbers and device.on_torch and provider.binds_to is not None
        self._bound = None
        if self.on_device:
            from tensorpier_server.backends.onnx.binding import BoundSession

            self._bound = BoundSession(self._session, self.signature, provider, device, _copy_out)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        run = self._run if self._bound is None else self._bound.run
        options = onnxruntime.RunOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        scope.interrupt.on_request(lambda: setattr(options, "terminate", True))
        try:
            try:
                return run(inputs, outputs, options)
            except RUNTIME_ERRORS as failure:
                if not errors.is_over_the_arena(failure):
                    raise
            self.trim()  # the arena may have been full of idle regions of other sizes
            return run(inputs, outputs, options)
        except RUNTIME_ERRORS as failure:
            raise errors.of_a_run(failure, self._device) from None

    def trim(self) -> None:
        """An arena shrinks only at the end of a run, so this starts one that stops before its first node."""
        options = onnxruntime.RunOptions()
        options.log_severity_level, options.terminate = _LOG_ONLY_FATAL, True
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arenas)
        with contextlib.suppress(MemoryError, *RUNTIME_ERRORS):
            blanks = {name: _blank(spec) for name, spec in self.signature.inputs.items() if not spec.optional}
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
                tensors.update({f"{name}.{index}": strings.to_bytes(item) for index, item in enumerate(value)})
            elif value is not None:
                tensors[name] = strings.to_bytes(value)
        return tensors

    def _to_runtime(self, name: str, array: Array) -> Any:
        element = self.signature.inputs[name].element
        if element is ElementType.BYTES:
            return strings.to_text(array)
        if element in _NOT_IN_NUMPY:
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _NOT_IN_NUMPY[element])
        return onnxruntime.OrtValue.ortvalue_from_numpy(array) if self._gives_ort_values else array


@contextlib.contextmanager
def _linked_weights(options: Any, model: Path, names: Sequence[str]) -> Iterator[None]:
    """ONNX Runtime refuses weights behind a link that leaves the model's folder, as in the hub's cache and in DVC's.

    Those are handed over in memory. A name that itself leaves the folder is still refused, and an upload has no links.
    """
    folders = (model.parent.resolve(), model.resolve().parent)
    files = [model.parent / name for name in names]
    escapes = any(Path(name).is_absolute() or ".." in Path(name).parts for name in names)
    if not escapes and not all(any(map(file.resolve().is_relative_to, folders)) for file in files):
        contents = [np.memmap(file, mode="r") for file in files]  # which must outlast the load
        options.add_external_initializers_from_files_in_memory(names, contents, list(map(len, contents)))
    yield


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
