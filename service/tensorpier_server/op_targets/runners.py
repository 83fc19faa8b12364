"""Ops inside the worker."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall
from tensorpier_server.ops.kernels.cache import KernelCache
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.precompile import uncompiled
from tensorpier_server.ops.registry import builtin_ops
from tensorpier_server.ops.run_context import RunContext
from tensorpier_server.ops.user.definition import load_user_op
from tensorpier_server.targets import Device, DeviceTensors, Runner, Scope, Tensors


class Step(Enum):
    PROCESS = auto()
    RESHAPE = auto()
    DTYPE = auto()


class UserJob(NamedTuple):
    """Only the worker imports a plug-in, so all three of its functions come as jobs, with their params unparsed."""

    step: Step
    call: OpCall
    about: Sequence[Any] = ()  # the shapes or dtypes that are asked about


class OpRunner:
    def __init__(self, op: Op, device: Device, max_result_bytes: int, on_torch: bool = False) -> None:
        self.on_device = on_torch
        self.op = op
        self._device = device
        self._max_result_bytes = max_result_bytes
        self._process: Callable[[list[Any], object, RunContext], list[Any]] = op.process
        if on_torch:
            from tensorpier_server.ops.nn.on_torch import process

            self._process = partial(process, op)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors:
        device = self._device
        context = RunContext(device.threads, self._max_result_bytes, scope.allocate, device.run_memory, scope.derived)
        scope.interrupt.on_request(context.stop)
        results = self._process(list(inputs.values()), params, context)
        return dict(zip(outputs, results, strict=True)) if outputs else _numbered(results)

    def trim(self) -> None:
        """Ops keep nothing between runs."""


class UserOpRunner(OpRunner):
    def run(self, inputs: Tensors, outputs: tuple[str, ...], params: UserJob, scope: Scope) -> Tensors:
        step, call, about = params
        parsed = self.op.parse_params(call.params, call.struct)
        if step is Step.RESHAPE:
            return _numbered([np.array(shape, np.int64) for shape in self.op.reshape(about, parsed)])
        if step is Step.DTYPE:
            return _numbered([np.empty(0, dtype) for dtype in self.op.dtype(about, parsed)])
        return super().run(inputs, outputs, parsed, scope)


class BuiltinLoadable(NamedTuple):
    name: str
    cache: KernelCache
    max_result_bytes: int

    def load(self, device: Device) -> tuple[Runner, None]:
        op = builtin_ops().find(self.name)
        if device.on_torch and isinstance(op.definition, DeviceOpDefinition):
            return OpRunner(op, device, self.max_result_bytes, on_torch=True), None
        # Compiling here would hold up every other run.
        if uncompiled([op], self.cache):
            raise Cause.UNAVAILABLE.error("its kernels have just left the cache")
        try:
            op.load(self.cache)
        except (ImportError, OSError) as failure:
            raise Cause.LIBRARY_FAILED.error(f"{type(failure).__name__}: {failure}") from None
        return OpRunner(op, device, self.max_result_bytes), None


class UserLoadable(NamedTuple):
    source: str
    max_result_bytes: int

    def load(self, device: Device) -> tuple[Runner, object]:
        op = load_user_op(self.source)
        return UserOpRunner(op, device, self.max_result_bytes), op.schema()


def _numbered(arrays: Sequence[Any]) -> Tensors:
    return {f"output{position}": array for position, array in enumerate(arrays)}
