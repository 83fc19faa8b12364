"""Ops inside the worker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.kernels.cache import KernelCache
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.precompile import uncompiled
from tensorpier_server.ops.registry import builtin_ops
from tensorpier_server.ops.run_context import RunContext
from tensorpier_server.ops.user.definition import load_user_op
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import BuiltinOpSpec, OnnxOpsSpec, UserOpSpec
from tensorpier_server.spec.op_jobs import Step, UserJob
from tensorpier_server.spec.runners import Runner, Scope
from tensorpier_server.spec.tensors import DeviceTensors, Tensors


class OpRunner:
    """The runner of a built-in op, on our kernels or on torch's."""

    def __init__(self, op: Op, device: Device, max_result_bytes: int, on_torch: bool = False) -> None:
        self.on_device = on_torch
        self.op = op
        self._device = device
        self._max_result_bytes = max_result_bytes
        self._process: Callable[[list[Any], object, RunContext], list[Any]] = op.process
        if on_torch:
            from tensorpier_server.backends.cuda_graphs import with_room
            from tensorpier_server.ops.nn.on_torch import process

            # One that writes into an input cannot be run again.
            writes = any(declared.modified for declared in op.definition.inputs)
            self._process = partial(process, op) if writes else partial(with_room, device, process, op)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors:
        device = self._device
        context = RunContext(device.threads, self._max_result_bytes, scope.allocate, device.run_memory, scope.prepacked)
        scope.interrupt.on_request(context.stop)
        results = self._process(list(inputs.values()), params, context)
        scope.outputs_are_fresh = self.on_device and all(result.is_contiguous() for result in results)
        return dict(zip(outputs, results, strict=True)) if outputs else _numbered(results)

    def trim(self) -> None:
        """Ops keep nothing between runs."""


class UserOpRunner(OpRunner):
    """The runner of a plug-in's op, which also answers questions about its outputs' shapes and types."""

    def run(self, inputs: Tensors, outputs: tuple[str, ...], params: UserJob, scope: Scope) -> Tensors:
        step, call, about = params
        parsed = self.op.parse_params(call.params, call.struct)
        if step is Step.RESHAPE:
            return _numbered([np.array(shape, np.int64) for shape in self.op.reshape(about, parsed)])
        if step is Step.DTYPE:
            return _numbered([np.empty(0, dtype) for dtype in self.op.dtype(about, parsed)])
        return super().run(inputs, outputs, parsed, scope)


def load_builtin(spec: BuiltinOpSpec, device: Device) -> Runner:
    op, cache = builtin_ops().find(spec.name), KernelCache(spec.kernel_cache)
    if device.on_torch and isinstance(op.definition, DeviceOpDefinition):
        return OpRunner(op, device, spec.max_result_bytes, on_torch=True)
    # Compiling here would hold up every other run.
    if uncompiled([op], cache):
        raise Cause.UNAVAILABLE.error("its kernels have just left the cache")
    try:
        op.load(cache)
    except (ImportError, OSError) as failure:
        raise Cause.LIBRARY_FAILED.error(f"{type(failure).__name__}: {failure}") from None
    return OpRunner(op, device, spec.max_result_bytes)


def load_user(spec: UserOpSpec, device: Device) -> tuple[Runner, object]:
    op = load_user_op(spec.source, spec.code)
    return UserOpRunner(op, device, spec.max_result_bytes), op.schema()


def load_onnx(spec: OnnxOpsSpec, device: Device) -> Runner:
    if spec.max_result_bytes is None:
        from tensorpier_server.backends.onnx.ops.inference import InferenceRunner

        return InferenceRunner()
    from tensorpier_server.backends.onnx.ops.runner import ProgramRunner

    return ProgramRunner(device, spec.max_result_bytes)


def _numbered(arrays: Sequence[Any]) -> Tensors:
    return {f"output{position}": array for position, array in enumerate(arrays)}
