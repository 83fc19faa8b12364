"""A built-in op: checked in the server process, and loaded into the worker on its first use."""

import asyncio
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.operands import DType
from tensorpier_server.registry.ops.compiling import Compiler
from tensorpier_server.registry.ops.served import RunJob, job_on, target_for
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.load_specs import BuiltinOpSpec, RunnerLoader
from tensorpier_server.spec.tensors import result_too_large


class OpLoadContext(NamedTuple):
    """What loading an op needs of the rest of the server: the workers, the kernel compiler and the limits."""

    host: RunnerLoader
    devices: RunnerLoader
    all_on_torch: bool  # so that the device ops need no kernels of ours
    compiler: Compiler
    max_result_bytes: int


class BuiltinOp:
    """A built-in op as a `ServedOp`. Its calls are checked here, before they are queued."""

    def __init__(self, op: Op, load_context: OpLoadContext) -> None:
        self.name, self.number, self.sub_op = op.name, op.number, op.sub_op
        self.schema = op.schema
        self.loaded = False
        self.on_device = isinstance(op.definition, DeviceOpDefinition)
        self.needs_kernels = not (self.on_device and load_context.all_on_torch)
        self.modified: Container[int] = [at for at, declared in enumerate(op.definition.inputs) if declared.modified]
        self.op = op
        self._load_context = load_context
        self.target = target_for(op.name, self.on_device)
        self._loading: asyncio.Task[OdlaError | None] | None = None

    def job(self, inputs: Sequence[Array], call: OpCall) -> Job:
        params = self.op.parse_params(call.params, call.struct)
        result_bytes, limit = self.op.check(inputs, params), self._load_context.max_result_bytes
        if result_bytes > limit:
            raise result_too_large(str(result_bytes), limit)
        job = job_on(self.target, inputs, self.op.output_names(len(inputs), params), params)
        job.result_size = result_bytes
        return job

    async def load(self, principal: Hashable) -> None:
        if self.needs_kernels:
            await self._load_context.compiler.compile(self.op, principal)
        if self.loaded:
            return
        if self._loading is None:
            self._loading = asyncio.create_task(self._load_into_worker())
        if failure := await asyncio.shield(self._loading):
            raise failure.cause.error(f"op {self.name} could not be loaded: {failure}")

    async def reshape(self, shapes: Sequence[Shape], call: OpCall, run: RunJob) -> list[Shape]:
        return self.op.reshape(shapes, self.op.parse_params(call.params, call.struct))

    async def dtype(self, dtypes: Sequence[DType], call: OpCall, run: RunJob) -> list[DType]:
        return self.op.dtype(dtypes, self.op.parse_params(call.params, call.struct))

    async def _load_into_worker(self) -> OdlaError | None:
        load_context = self._load_context
        host = load_context.devices if self.on_device else load_context.host
        spec = BuiltinOpSpec(self.name, load_context.compiler.cache.folder, load_context.max_result_bytes)
        try:
            await host.load(self.target.key, spec, self._lost, proven=True, urgent=False)
        except OdlaError as failure:
            return failure
        finally:
            self._loading = None
        self.loaded = True
        return None

    def _lost(self, reason: OdlaError) -> None:
        """Marks it unloaded after a restart could not restore it, so that the next request loads it again."""
        self.loaded = False
