"""ONNX's operators as `ServedOp`s, and the two runners that all of them share."""

import asyncio
import importlib
import pickle
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol.documents import OpSchema
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import ONNX_PREFIX, OpCall
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.common.json_text import encode
from tensorpier_server.ops.operands import DType
from tensorpier_server.registry.ops.builtin import OpLoadContext
from tensorpier_server.registry.ops.loads import OpLoad
from tensorpier_server.registry.ops.served import RunJob, job_on, target_for
from tensorpier_server.spec.backends import ONNX_RUNTIME
from tensorpier_server.spec.jobs import Job, Target
from tensorpier_server.spec.load_specs import OnnxOpsSpec
from tensorpier_server.spec.onnx_programs import (
    INFERENCE,
    RUNS,
    Node,
    Operand,
    Program,
    ProgramQuery,
    ProgramRun,
    every_node,
)
from tensorpier_server.tenants.tenant import Tenant

_CALLS_KEPT = 256
# The type of an input whose shape alone is asked about.
_ANY_TYPE = np.dtype("V0")


class _Call(NamedTuple):
    target: Target
    pickled: bytes
    outputs: tuple[str, ...]


class OnnxOps:
    """What ONNX's ops have in common. The onnx package is slow to import, so nothing is read before it is needed."""

    def __init__(self, load_context: OpLoadContext) -> None:
        self.on_device = True
        self.runs: OpLoad
        self._context = load_context
        self._spec = OnnxOpsSpec(load_context.max_result_bytes)
        self._inference = OpLoad(load_context.host, INFERENCE, OnnxOpsSpec(None))
        self._listing: dict[str, bytes] = {}
        self._is_imported = self._is_placed = False
        self.checked_call = lru_cache(_CALLS_KEPT)(self._check_call)
        self._inference_target = lru_cache(_CALLS_KEPT)(_inference_target)

    async def import_schemas(self) -> None:
        if not self._is_imported:
            await asyncio.to_thread(importlib.import_module, f"{__package__}.parsing")
            self._is_imported = True

    async def find(self, tenant: Tenant, name: str) -> "OnnxOp":
        require_right(tenant)
        if not self._is_placed:
            await self._place()
        from tensorpier_server.registry.ops.onnx import schemas

        return OnnxOp(self, schemas.find(name), tenant)

    def label(self, name: str) -> str | None:
        """For the metrics: the op's own spelling, if there is such an op."""
        if not self._is_imported:
            return None
        from tensorpier_server.registry.ops.onnx import schemas

        return schemas.names().get(name.lower())

    async def listing(self) -> dict[str, bytes]:
        """Each op's schema as JSON, by its operator."""
        if not self._listing:
            await self.import_schemas()
            from tensorpier_server.registry.ops.onnx import schemas

            listing = {}
            for op in map(schemas.find, schemas.names()):
                listing[op] = encode(schemas.describe(op))
                await asyncio.sleep(0)
            self._listing = listing
        return self._listing

    async def schema_json(self, name: str) -> bytes:
        listing = await self.listing()
        from tensorpier_server.registry.ops.onnx import schemas

        return listing[schemas.find(name)]

    def target(self, nodes: Iterable[Node], label: str, name: str, is_model: bool = False) -> Target:
        """One for each program, so that its cost is learned apart."""
        return Target(RUNS, label, on_host=not self.on_device, needs=_subjects(nodes), name=name, is_model=is_model)

    async def infer(self, query: ProgramQuery, run: RunJob) -> list[Operand]:
        await self._inference.wait()
        job = Job(self._inference_target(_subjects(query.nodes)), {}, (), len(query.nodes), query)
        [pickled] = (await run(job)).outputs.values()
        operands: list[Operand] = pickle.loads(pickled.tobytes())
        return operands

    async def _place(self) -> None:
        await self.import_schemas()
        context = self._context
        on_host = context.host_fallback is not None and await context.host_fallback.applies_to(ONNX_RUNTIME)
        if not self._is_placed:
            self.runs = OpLoad(context.host if on_host else context.devices, RUNS, self._spec)
            self.on_device, self._is_placed = not on_host, True

    def _check_call(self, tenant: int, op: str, count: int, pickled_params: bytes) -> _Call:
        """`tenant` keeps one tenant from finding, by its timing, what another has called."""
        nodes, outputs = _parse(op, pickle.loads(pickled_params), list(map(str, range(count))))
        target = self.target(nodes, f"op {ONNX_PREFIX}{op}", ONNX_PREFIX + op)
        return _Call(target, pickle.dumps(Program(nodes, {}, outputs)), outputs)


class OnnxOp:
    """One of ONNX's operators, for one tenant. Its types and shapes are checked in a worker."""

    number: int | None = None
    sub_op: int | None = None
    modified: Container[int] = ()

    def __init__(self, shared: OnnxOps, op: str, tenant: Tenant) -> None:
        self.name, self.shared = ONNX_PREFIX + op, shared
        self.loaded, self.on_device = shared.runs.done, shared.on_device
        self._op, self._tenant = op, tenant

    def schema(self) -> OpSchema:
        from tensorpier_server.registry.ops.onnx import schemas

        return schemas.describe(self._op)

    def job(self, inputs: Sequence[Array], call: OpCall) -> Job:
        target, pickled, outputs = self.shared.checked_call(
            self._tenant.number, self._op, len(inputs), pickle.dumps(self._params(call))
        )
        return job_on(target, inputs, outputs, ProgramRun(self._tenant.number, pickled))

    def nodes(self, call: OpCall, inputs: Sequence[str], outputs: Sequence[str], step: str) -> list[Node]:
        return _parse(self._op, self._params(call), inputs, outputs, step)[0]

    async def load(self, principal: Hashable) -> None:
        await self.shared.runs.wait()

    async def reshape(self, shapes: Sequence[Shape], call: OpCall, run: RunJob) -> list[Shape]:
        results = await self._ask([Operand(_ANY_TYPE, shape) for shape in shapes], call, run)
        if any(each.shape is None for each in results):
            raise Cause.NOT_OFFERED.error(f"{self.name}: even the rank of its result depends on its inputs' values")
        return [each.shape or () for each in results]

    async def dtype(self, dtypes: Sequence[DType], call: OpCall, run: RunJob) -> list[DType]:
        return [each.dtype for each in await self._ask([Operand(dtype, None) for dtype in dtypes], call, run)]

    async def _ask(self, operands: Sequence[Operand], call: OpCall, run: RunJob) -> list[Operand]:
        inputs = {str(position): operand for position, operand in enumerate(operands)}
        nodes, outputs = _parse(self._op, self._params(call), list(inputs))
        return await self.shared.infer(ProgramQuery(nodes, inputs, outputs), run)

    def _params(self, call: OpCall) -> Mapping[str, Any]:
        if call.struct is not None:
            raise Cause.BAD_REQUEST.error(f"{self.name}: it has no param struct; give its params by name")
        return call.params


def require_right(tenant: Tenant) -> None:
    if not tenant.policy.upload:
        raise Cause.NOT_PERMITTED.error(f"tenant {tenant.name!r} may not run ONNX's operators (upload)")


def _parse(
    op: str, params: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str] | None = None, step: str = ""
) -> tuple[list[Node], tuple[str, ...]]:
    from tensorpier_server.registry.ops.onnx import parsing

    return parsing.parse(op, params, inputs, outputs, step)


def _subjects(nodes: Iterable[Node]) -> frozenset[str]:
    """What a quarantine bars, whether it is called alone, as a step or in a body."""
    return frozenset(target_for(ONNX_PREFIX + op).label for op in {node.op for node in every_node(nodes)})


def _inference_target(subjects: frozenset[str]) -> Target:
    return Target(INFERENCE, "ONNX's shape inference", on_host=True, needs=subjects, name=f"{ONNX_PREFIX}inference")
