"""A built-in op: checked in the engine's process, and loaded into the worker on its first use."""

from collections.abc import Container, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.executor.host_fallback import HostFallback
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.operands import DType
from tensorpier_server.registry.ops.compiling import Compiler
from tensorpier_server.registry.ops.loads import OpLoad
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
    kernel_cache: Path = Path()
    host_fallback: HostFallback | None = None


class BuiltinOp:
    """A built-in op as a `ServedOp`. Its calls are checked here, before they are queued."""

    def __init__(self, op: Op, load_context: OpLoadContext) -> None:
        self.name, self.number, self.sub_op = op.name, op.number, op.sub_op
        self.schema = op.schema
        self.on_device = isinstance(op.definition, DeviceOpDefinition)
        self.needs_kernels = not (self.on_device and load_context.all_on_torch)
        self.modified: Container[int] = [at for at, declared in enumerate(op.definition.inputs) if declared.modified]
        self.op = op
        self._load_context = load_context
        self.target = target_for(op.name, self.on_device)
        spec = BuiltinOpSpec(self.name, load_context.kernel_cache, load_context.max_result_bytes)
        self._load = OpLoad(load_context.devices if self.on_device else load_context.host, self.target.key, spec)

    @property
    def loaded(self) -> bool:
        return self._load.done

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
        await self._load.wait()

    async def reshape(self, shapes: Sequence[Shape], call: OpCall, run: RunJob) -> list[Shape]:
        return self.op.reshape(shapes, self.op.parse_params(call.params, call.struct))

    async def dtype(self, dtypes: Sequence[DType], call: OpCall, run: RunJob) -> list[DType]:
        return self.op.dtype(dtypes, self.op.parse_params(call.params, call.struct))
