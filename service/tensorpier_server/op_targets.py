"""The ops as targets: jobs in the server process, and one runner for them all in the worker."""

from collections.abc import Sequence

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.cache import KernelCache, default_folder
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.registry import OpRegistry, builtin_ops
from tensorpier_server.ops.run_context import RunContext
from tensorpier_server.targets import Device, Interrupt, Job, Runner, Target, Tensors, size_of

RUNNER_KEY = "ops"


class OpJobs:
    def __init__(self, registry: OpRegistry, max_result_bytes: int) -> None:
        self.registry = registry
        self._targets = {op.name: Target(RUNNER_KEY, f"op {op.name}") for op in registry}
        self._max_result_bytes = max_result_bytes

    def job(self, op: Op, inputs: Sequence[Array], params: object) -> Job:
        result_bytes = op.check(inputs, params)
        if result_bytes > self._max_result_bytes:
            raise Cause.TOO_LARGE.error(
                f"{op.name}: the result could take {result_bytes} bytes, over the limit of "
                f"{self._max_result_bytes} (max_response)"
            )
        by_position = {str(position): array for position, array in enumerate(inputs)}
        outputs = tuple(op.output_names(len(inputs), params))
        return Job(self._targets[op.name], by_position, outputs, size_of(by_position), (op.name, params))


class OpRunner:
    def __init__(self, registry: OpRegistry) -> None:
        self._registry = registry

    def run(
        self, inputs: Tensors, outputs: tuple[str, ...], params: tuple[str, object], interrupt: Interrupt
    ) -> Tensors:
        name, op_params = params
        op, context = self._registry.find(name), RunContext()
        op.load(KernelCache(default_folder()))
        interrupt.on_request(context.stop)
        return dict(zip(outputs, op.process(list(inputs.values()), op_params, context), strict=True))

    def trim(self) -> None:
        """Ops keep nothing between runs."""


class BuiltinOps:
    def load(self, device: Device) -> tuple[Runner, None]:
        return OpRunner(builtin_ops()), None
