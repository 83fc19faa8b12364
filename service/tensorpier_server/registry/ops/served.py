"""What the front ends may ask of an op, whether it is built in or a plug-in."""

from collections.abc import Awaitable, Callable, Container, Hashable, Sequence
from typing import Protocol, TypeAlias

from tensorpier.protocol.documents import OpSchema
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.operands import DType
from tensorpier_server.ops.registry import Findable
from tensorpier_server.spec.jobs import Job, JobResult, Target
from tensorpier_server.spec.tensors import size_of

# Puts a job through the fair queue, as the caller who asked.
RunJob: TypeAlias = Callable[[Job], Awaitable[JobResult]]


class ServedOp(Findable, Protocol):
    """An op in the engine's process: it describes itself, checks a call, and makes its job."""

    on_device: bool  # otherwise it runs on the host
    modified: Container[int]  # the positions of the inputs that it changes

    @property
    def loaded(self) -> bool: ...

    def schema(self) -> OpSchema: ...

    def job(self, inputs: Sequence[Array], call: OpCall) -> Job: ...

    async def load(self, principal: Hashable) -> None:
        """Waits until the worker can run its jobs. Cancelling the wait does not cancel the load."""

    async def reshape(self, shapes: Sequence[Shape], call: OpCall, run: RunJob) -> list[Shape]: ...

    async def dtype(self, dtypes: Sequence[DType], call: OpCall, run: RunJob) -> list[DType]: ...


def target_for(name: str, on_device: bool = False) -> Target:
    return Target(f"op {name}", f"op {name}", on_host=not on_device, name=name)


def job_on(target: Target, inputs: Sequence[Array], outputs: Sequence[str], params: object) -> Job:
    by_position = {str(position): array for position, array in enumerate(inputs)}
    return Job(target, by_position, tuple(outputs), size_of(by_position), params)
