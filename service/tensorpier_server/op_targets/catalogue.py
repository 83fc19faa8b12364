"""Every op that the server offers, and the start-up work that makes them ready."""

import asyncio
import logging
from collections.abc import Sequence

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.op_targets.builtin import BuiltinOp, Workshop
from tensorpier_server.op_targets.runners import UserLoadable
from tensorpier_server.op_targets.served import ServedOp, target_for
from tensorpier_server.op_targets.user import ServedUserOp
from tensorpier_server.ops.registry import OpRegistry, builtin_ops
from tensorpier_server.plugin_sources import name_of
from tensorpier_server.targets import TrialHost
from tensorpier_server.tracing import fault

log = logging.getLogger(__name__)


class OpCatalogue(OpRegistry[ServedOp]):
    def __init__(self, workshop: Workshop, trials: TrialHost, user_sources: Sequence[str]) -> None:
        self._builtin = [BuiltinOp(op, workshop) for op in builtin_ops()]
        super().__init__(self._builtin)
        self.expect(user_sources)
        self._workshop = workshop
        self._trials = trials
        self._user_sources = user_sources
        self.complete = asyncio.Event()  # each user op has been added or given up

    async def compile_missing(self) -> None:
        await self._workshop.compiler.compile_in_background(each.op for each in self._builtin if each.needs_kernels)

    async def load_user_ops(self) -> None:
        for source in self._user_sources:
            await self._load_user_op(source)
        self.complete.set()

    async def _load_user_op(self, source: str) -> None:
        host, key = self._workshop.host, target_for(name_of(source)).key
        loadable = UserLoadable(source, self._workshop.max_result_bytes)

        def lost(reason: OdlaError) -> None:
            host.unload(key)
            self.give_up(source, reason)
            log.error("%s", self.unavailable[name_of(source)], extra=fault("failed_load"))

        try:
            # An import can crash or hang as well as raise.
            await self._trials.try_out(loadable, 0)
            self.add(ServedUserOp(await host.load(key, loadable, lost, proven=True, urgent=False)))
        except OdlaError as reason:
            lost(reason)
