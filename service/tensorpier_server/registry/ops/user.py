"""A user op in the engine's process, which knows only its schema: a plug-in's code runs where a crash is survived."""

from collections.abc import Container, Hashable, Iterable, Sequence

from tensorpier.protocol.documents import OpSchema
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.operands import DType
from tensorpier_server.registry.ops.served import RunJob, job_on, target_for
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.op_jobs import Step, UserJob


class ServedUserOp:
    """A plug-in op as a `ServedOp`. Even its shape and type inference runs in its worker, through the queue."""

    number: int | None = None
    loaded = True
    on_device = False
    modified: Container[int] = ()

    def __init__(self, schema: OpSchema, pool: object) -> None:
        """`pool` is the queue of its worker."""
        self.name, self.sub_op = schema["name"], schema.get("sub_op")
        self._schema = schema
        self._target = target_for(self.name)
        # A second target, so that the cost of shape and type inference is learned apart from that of runs.
        self._questions = target_for(self.name)
        self._target.pool = self._questions.pool = pool

    def schema(self) -> OpSchema:
        return self._schema

    def job(self, inputs: Sequence[Array], call: OpCall) -> Job:
        return job_on(self._target, inputs, (), UserJob(Step.PROCESS, call))

    async def load(self, principal: Hashable) -> None:
        """It was loaded before it was listed."""

    async def reshape(self, shapes: Sequence[Shape], call: OpCall, run: RunJob) -> list[Shape]:
        return [tuple(sizes.tolist()) for sizes in await self._ask(UserJob(Step.RESHAPE, call, shapes), run)]

    async def dtype(self, dtypes: Sequence[DType], call: OpCall, run: RunJob) -> list[DType]:
        return [sample.dtype for sample in await self._ask(UserJob(Step.DTYPE, call, dtypes), run)]

    async def _ask(self, question: UserJob, run: RunJob) -> Iterable[Array]:
        return (await run(job_on(self._questions, (), (), question))).outputs.values()
