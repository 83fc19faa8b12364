"""Runs an ONNX model in one session of ONNX Runtime."""

import contextlib
import ctypes
import logging
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx
import onnxruntime

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.backends import background
from tensorpier_server.backends.onnx import errors, strings
from tensorpier_server.backends.onnx.arenas import Arenas
from tensorpier_server.backends.onnx.errors import RUNTIME_ERRORS
from tensorpier_server.backends.onnx.guards import Guards
from tensorpier_server.backends.onnx.providers import index_of, provider_for
from tensorpier_server.backends.onnx.sessions import session_options
from tensorpier_server.backends.onnx.source import ModelSource
from tensorpier_server.common.onnx_sessions import LOG_ONLY_FATAL
from tensorpier_server.devices.capture_mode import between_captures, capture_lock
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec
from tensorpier_server.spec.tensors import DeviceTensors, Tensors

if TYPE_CHECKING:
    from tensorpier_server.backends.onnx.binding import BoundSession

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
# A session's thread pool takes over 10 ms to start, and one that sessions share spins on for 30 ms after each run. So a
# small model starts without one, and is opened again with one once its runs have lost about that long to the lack.
_SMALL_MODEL_BYTES = 2**20
_BRIEF_RUN_SECONDS = 0.0002  # more threads would not speed it up
_POOL_SECONDS = 0.01
# An accelerator's session needs the host's threads only for these, and is not opened again.
_HOST_OPS = ("TreeEnsemble", "SVM")

_Run: TypeAlias = Callable[[Any, tuple[str, ...], Any], DeviceTensors]

_cpu_arenas = Arenas()

log = logging.getLogger(__name__)


class OnnxRunner:
    """One session of a model, with index guards in its graph. Both lanes may run it at once."""

    def __init__(
        self,
        source: ModelSource,
        device: Device,
        tuning: Mapping[str, str],
        stream: Any = None,
        wants_a_pool: bool | None = None,
    ) -> None:
        """`tuning` adds to the provider's options. A provider that takes a stream gets `stream`, or a shared one."""
        self.source, self.tuning, self._device = source, tuning, device
        self.provider = provider = provider_for(device)
        provider.require_installed(device, onnxruntime.get_available_providers())
        provider_options = {**provider.options_for(device, source.size), **tuning}
        if provider.takes_stream:
            from tensorpier_server.backends.onnx.binding import shared_stream

            stream = shared_stream(device) if stream is None else stream
            if hasattr(stream, "cuda_stream"):
                provider_options["user_compute_stream"] = str(stream.cuda_stream)
                _load_cuda_libraries()
        is_small = source.size <= _SMALL_MODEL_BYTES
        if device.is_accelerator:
            is_small = is_small and not any(op.startswith(_HOST_OPS) for op in source.ops)
        elif wants_a_pool is not None:
            is_small = not wants_a_pool
        self._threads = 1 if is_small else device.threads
        self._may_get_a_pool = self._threads < device.threads and not device.is_accelerator and wants_a_pool is None
        self._lost_seconds = 0.0
        self._provider_options, self._stream = provider_options, stream
        try:
            self._session, self.guards = self._open_guarded(provider_options)
            self._outputs = {v.name: _spec(v, source.scalars, is_input=False) for v in self._session.get_outputs()}
            inputs = {value.name: _spec(value, source.scalars, is_input=True) for value in self._session.get_inputs()}
            overrides = {
                value.name: _spec(value, source.scalars, is_input=True)
                for value in self._session.get_overridable_initializers()
                if value.name in source.overrides
            }
        except RUNTIME_ERRORS as failure:
            raise errors.of_a_load(failure, device) from None
        outputs = {name: spec for name, spec in self._outputs.items() if name != self.guards.output}
        self.overrides = frozenset(overrides)
        self.signature = Signature(
            inputs | {name: spec._replace(optional=True) for name, spec in overrides.items()}, outputs
        )
        provider.require_granted(device, self._session.get_providers())
        self._session.disable_fallback()  # older releases ignore `enable_fallback`
        self.flags = () if self.guards.output is None else (self.guards.output,)
        self._arenas = "cpu:0" + f";gpu:{index_of(device)}" * (provider.binds_to == "cuda")
        specs = [*inputs.values(), *overrides.values(), *outputs.values()]
        only_numbers = not any(spec.element is ElementType.BYTES or spec.sequence or spec.optional for spec in specs)
        self._all_in_numpy = only_numbers and not any(spec.element in _NOT_IN_NUMPY for spec in specs)
        self.can_write_in_place = self._all_in_numpy and not device.is_accelerator
        self._gives_ort_values = any(spec.element in _NOT_IN_NUMPY for spec in self.signature.outputs.values())
        if self._gives_ort_values and any(spec.element is ElementType.BYTES or spec.sequence for spec in specs):
            raise Cause.BAD_DTYPE.error("a model with BF16 or FP8 outputs cannot also have strings or sequences")
        self.on_device = only_numbers and device.on_torch and provider.binds_to is not None
        self.bound = self._bind(self._session)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        if self.bound is None:
            return self.run_on_host(inputs, outputs, scope.interrupt)
        results = self.fetch(self.bound.run, inputs, outputs, scope.interrupt)
        for name in self.flags:
            self.bound.check_later(results.pop(name), self.guards.check, scope)
        return results

    def run_on_host(self, inputs: Tensors, outputs: tuple[str, ...], interrupt: Interrupt) -> Tensors:
        """From and to numpy arrays, on any provider. It waits for the device."""
        results = self.fetch(self._run, inputs, outputs, interrupt)
        for name in self.flags:
            self.guards.check(results.pop(name))
        return results

    def run_into(self, inputs: Tensors, places: Tensors, interrupt: Interrupt) -> Tensors:
        """Writes each output into its place, which has its shape and type. Only if it `can_write_in_place`."""

        def run(inputs: Tensors, _: tuple[str, ...], options: Any) -> Tensors:
            binding = self._session.io_binding()
            for name in self.flags:
                binding.bind_output(name)
            for name, array in inputs.items():
                binding.bind_cpu_input(name, array)
            for name, place in places.items():
                binding.bind_output(name, "cpu", 0, place.dtype, place.shape, place.ctypes.data)
            self._session.run_with_iobinding(binding, options)
            return {name: binding.get_outputs()[0].numpy() for name in self.flags}

        for flags in self.fetch(
            run, {name: np.require(each, None, "C") for name, each in inputs.items()}, (), interrupt
        ).values():
            self.guards.check(flags)
        return places

    def fetch(self, run: _Run, inputs: DeviceTensors, outputs: tuple[str, ...], interrupt: Interrupt) -> DeviceTensors:
        """Calls `run` for the outputs and the guards' flags, and once more if freeing memory may help."""
        began = time.thread_time() if self._may_get_a_pool else None
        try:
            try:
                return run(inputs, outputs + self.flags, run_options(interrupt))
            except RUNTIME_ERRORS as failure:
                if not self._free_memory_for(failure):
                    raise
            return run(inputs, outputs + self.flags, run_options(interrupt))
        except RUNTIME_ERRORS as failure:
            error = errors.of_a_run(failure, self._device)
            raise (self._explain(error, inputs) if isinstance(error, OdlaError) else error) from None
        finally:
            if began is not None:
                self._ran_without_a_pool(time.thread_time() - began)

    def trim(self) -> None:
        """An arena shrinks only at the end of a run, so this starts one that stops before its first node."""
        options = run_options()
        options.terminate = True
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arenas)
        freeing = between_captures() if self.provider.binds_to == "cuda" else contextlib.nullcontext()
        with freeing, contextlib.suppress(MemoryError, *RUNTIME_ERRORS):
            blanks = {name: _blank(spec) for name, spec in self.signature.inputs.items() if not spec.optional}
            self._run(blanks, tuple(self.signature.outputs), options)

    def _explain(self, error: OdlaError, inputs: DeviceTensors) -> OdlaError:
        """Exporters give one name to dimensions that may differ, so only a failed run reports a mismatch."""
        error = self.guards.explain(error)
        if error.cause is not Cause.BAD_REQUEST:
            return error
        lengths: defaultdict[str, dict[int, str]] = defaultdict(dict)  # each with the first input that has it
        for value in self._session.get_inputs():
            if value.name in inputs:
                for dimension, length in zip(value.shape, inputs[value.name].shape, strict=False):
                    if isinstance(dimension, str):
                        lengths[dimension].setdefault(length, value.name)
        for dimension, found in lengths.items():
            if len(found) > 1:
                listed = " but ".join(f"{length} in {quoted(name)}" for length, name in list(found.items())[:2])
                return error.cause.error(f"the dimension {quoted(dimension)} is {listed}, and {error}")
        return error

    def _bind(self, session: Any) -> "BoundSession | None":
        if not self.on_device:
            return None
        from tensorpier_server.backends.onnx import binding

        with_flags = Signature(self.signature.inputs, self._outputs)
        return binding.BoundSession(session, with_flags, self.provider, self._device, self._stream, _copy_out)

    def _ran_without_a_pool(self, seconds: float) -> None:
        self._lost_seconds = max(self._lost_seconds + seconds - _BRIEF_RUN_SECONDS, 0.0)
        if self._lost_seconds > _POOL_SECONDS and self._may_get_a_pool:
            self._may_get_a_pool = False
            background.submit(partial(background.call_if_alive, weakref.WeakMethod(self._open_with_a_pool)))

    def _open_with_a_pool(self) -> None:
        """Runs that are under way finish in the old session."""
        self._threads = self._device.threads
        try:
            session, _ = self._open_guarded(self._provider_options)
        except Exception as failure:
            log.warning("%s keeps running on one thread: %r", self.source.file.path, str(failure))
            return
        session.disable_fallback()
        self._session, self.bound = session, self._bind(session)

    def _free_memory_for(self, failure: Exception) -> bool:
        device_full = errors.is_device_full(failure, self._device)
        if not device_full and not errors.is_over_the_arena(failure):
            return False
        self.trim()  # the arena may have been full of idle regions of other sizes
        if device_full and self.bound is not None:
            from tensorpier_server.backends.cuda_graphs import make_room

            make_room(self._device)
        return True

    def _open_guarded(self, provider_options: dict[str, str]) -> tuple[Any, Guards]:
        if not self.source.has_lookups:
            return self._open(provider_options, guarded=False)
        try:
            return self._open(provider_options, guarded=True)
        except Exception as failure:
            reason = str(failure)
        # If the model itself is at fault, this says so in the model's own terms.
        opened = self._open(provider_options, guarded=False)
        if self._device.is_accelerator:  # unlike the CPU's, its kernels do not check indices
            raise Cause.NOT_OFFERED.error(f"its indices cannot be checked on {self._device.name}: {reason}")
        log.warning("%s runs without index guards, so its errors do not name inputs: %r", self.source.file.path, reason)
        return opened

    def _open(self, provider_options: dict[str, str], guarded: bool) -> tuple[Any, Guards]:
        options = session_options(self._threads, self.source.op_libraries)
        with (
            self.source.opened(options, guarded) as (model, guards),
            capture_lock if self.provider.binds_to == "cuda" else contextlib.nullcontext(),
            _cpu_arenas.for_a_load(options, self.source.size, self._device.run_memory),
        ):
            providers = [(self.provider.name, provider_options)]
            session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
        return session, guards

    def _run(self, inputs: Tensors, outputs: tuple[str, ...], options: Any) -> Tensors:
        if self._all_in_numpy:
            return dict(zip(outputs, self._session.run(outputs, inputs, options), strict=True))
        return self._run_converting(inputs, outputs, options)

    def _run_converting(self, inputs: Tensors, outputs: tuple[str, ...], options: Any) -> Tensors:
        feed = {name: self._to_runtime(name, array) for name, array in inputs.items()}
        if self._gives_ort_values:
            values = self._session.run_with_ort_values(outputs, feed, options)
            return {
                name: _copy_out(value, self._outputs[name].element)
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


def run_options(interrupt: Interrupt | None = None) -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = LOG_ONLY_FATAL
    if interrupt is not None:
        interrupt.on_request(lambda: setattr(options, "terminate", True))
    return options


@cache
def _load_cuda_libraries() -> None:
    """pip puts them where the system's loader does not look. Those that torch has already loaded are kept."""
    onnxruntime.preload_dlls()


def _blank(spec: TensorSpec) -> Array:
    shape = [max(size, 0) for size in spec.dims()]
    if spec.element is ElementType.BYTES:
        return np.full(shape, b"", np.object_)
    return np.zeros(shape, spec.element.dtype)


def _spec(value: Any, scalars: Container[str], is_input: bool) -> TensorSpec:
    match = _TYPE.fullmatch(value.type)
    if match is None or match["element"] not in _ELEMENTS or (is_input and match["sequence"]):
        role = "input" if is_input else "output"
        raise Cause.BAD_DTYPE.error(f"{role} {value.name!r} is a {value.type}, which cannot cross the wire")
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
