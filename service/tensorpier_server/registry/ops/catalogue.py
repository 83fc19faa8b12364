"""Every op that the server offers, and the start-up work that makes them ready."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.op_call import OpCall, is_onnx
from tensorpier_server.common.json_text import encode
from tensorpier_server.common.plugin_sources import name_of, read_source
from tensorpier_server.common.tracing import fault
from tensorpier_server.ops.registry import OpRegistry, builtin_ops
from tensorpier_server.registry.ops.builtin import BuiltinOp, OpLoadContext
from tensorpier_server.registry.ops.onnx.served import OnnxOps
from tensorpier_server.registry.ops.served import ServedOp, target_for
from tensorpier_server.registry.ops.user import ServedUserOp
from tensorpier_server.spec.load_specs import RunnerLoader, UntrustedLoader, UserOpSpec
from tensorpier_server.tenants.tenant import Tenant

# Each is a process. Further user ops share these.
MAX_OP_WORKERS = 8

log = logging.getLogger(__name__)


class OpWorker(NamedTuple):
    """A worker for a user op, with its queue. Code that holds the GIL or cannot be stopped delays nothing else."""

    loader: RunnerLoader
    pool: object


class OpCatalogue(OpRegistry[ServedOp]):
    """The built-in and user ops by name and number. User ops are added once they pass a trial import."""

    def __init__(
        self,
        load_context: OpLoadContext,
        trials: UntrustedLoader,
        user_sources: Sequence[str],
        start_worker: Callable[[str], OpWorker],
    ) -> None:
        self.revision = 0  # it rises whenever an op is added or given up
        self._schemas: dict[str, bytes] = {}
        self.onnx = OnnxOps(load_context)
        self._builtin = [BuiltinOp(op, load_context) for op in builtin_ops()]
        super().__init__(self._builtin)
        self.expect(user_sources)
        self._load_context = load_context
        self._trials = trials
        self._user_sources = user_sources
        self._start_worker = start_worker
        self._workers: list[OpWorker] = []  # by user op
        self.complete = asyncio.Event()  # each user op has been added or given up

    def add(self, op: ServedOp) -> None:
        super().add(op)
        self._schemas[op.name] = encode(op.schema())
        self.revision += 1

    def give_up(self, source: str, reason: OdlaError) -> None:
        super().give_up(source, reason)
        self.revision += 1

    async def resolve_for(self, tenant: Tenant, call: OpCall) -> ServedOp:
        """As `resolve`, but it also finds ONNX's ops, which need a right."""
        return await self.onnx.find(tenant, call.op) if is_onnx(call.op) else self.resolve(call)

    def label(self, name: str) -> str | None:
        """An op's own spelling of its name, if there is such an op."""
        return self.onnx.label(name) if (op := self.get(name)) is None else op.name

    async def schema_json(self, name: str) -> bytes:
        return await self.onnx.schema_json(name) if is_onnx(name) else self._schemas[self.find(name).name]

    async def all_schemas_json(self) -> list[bytes]:
        """ONNX's come last."""
        of_onnx = await self.onnx.listing()
        return [*(self._schemas[op.name] for op in self), *of_onnx.values()]

    async def compile_missing(self) -> None:
        await self._load_context.compiler.compile_in_background(each.op for each in self._builtin if each.needs_kernels)

    async def load_user_ops(self) -> None:
        for source in self._user_sources:
            await self._load_user_op(source)
        self.complete.set()

    async def _load_user_op(self, source: str) -> None:
        key = target_for(name_of(source)).key
        worker: OpWorker | None = None
        spec = UserOpSpec(source, self._load_context.max_result_bytes, await asyncio.to_thread(read_source, source))

        def lost(reason: OdlaError) -> None:
            if worker is not None:
                worker.loader.unload(key)
            self.give_up(source, reason)
            log.error("%s", self.unavailable[name_of(source)], extra=fault("failed_load"))

        try:
            # An import can crash or hang as well as raise.
            await self._trials.try_out(spec, 0)
            shares = len(self._workers) >= MAX_OP_WORKERS
            self._workers.append(worker := self._workers[-MAX_OP_WORKERS] if shares else self._start_worker(key))
            schema = await worker.loader.load(key, spec, lost, proven=True, urgent=False)
            self.add(ServedUserOp(schema, worker.pool))
        except OdlaError as reason:
            lost(reason)
