"""Workers that can stand in for one another, as each holds every runner."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.running_time import running_time
from tensorpier_server.executor.supervisor import Supervisor
from tensorpier_server.spec.load_specs import LoadSpec

# Once one worker has loaded something, the others get as long again, or this long, before service begins without them.
_STRAGGLER_SECONDS = 1.0


class WorkerPool:
    """A `RunnerLoader` that loads each runner into every one of its workers."""

    def __init__(self, supervisors: Sequence[Supervisor]) -> None:
        self.supervisors = supervisors

    @property
    def ready(self) -> bool:
        return any(supervisor.ready for supervisor in self.supervisors)

    @property
    def outage(self) -> str:
        """Empty while any of its workers is up, or may come back."""
        for supervisor in self.supervisors:
            if not supervisor.outage:
                return ""
        return self.supervisors[0].outage

    def check_available(self) -> None:
        if outage := self.outage:
            raise Cause.OUT_OF_SERVICE.error(outage)

    def is_restoring(self, key: str) -> bool:
        return all(supervisor.is_restoring(key) for supervisor in self.supervisors if supervisor.ready)

    async def load(
        self, key: str, spec: LoadSpec, on_lost: Callable[[OdlaError], None], proven: bool, urgent: bool = True
    ) -> Any:
        """It fails if any worker cannot load it."""

        def lost(reason: OdlaError) -> None:
            self.unload(key)
            on_lost(reason)

        def lost_if_failed(load: asyncio.Task[Any]) -> None:
            if not load.cancelled() and isinstance(reason := load.exception(), OdlaError):
                lost(reason)

        loads = [asyncio.create_task(each.load(key, spec, lost, proven, urgent)) for each in self.supervisors]
        began = running_time()
        try:
            await asyncio.wait(loads, return_when=asyncio.FIRST_COMPLETED)
            done, pending = await asyncio.wait(loads, timeout=max(running_time() - began, _STRAGGLER_SECONDS))
            if failures := [failure for load in done if (failure := load.exception())]:
                raise failures[0]
        except BaseException:
            for load in loads:
                load.cancel()
            self.unload(key)
            raise
        for load in pending:
            load.add_done_callback(lost_if_failed)
        return next(load.result() for load in loads if load.done())

    def unload(self, key: str) -> None:
        for supervisor in self.supervisors:
            supervisor.unload(key)

    async def ask(self, question: LoadSpec) -> Any:
        best = max(self.supervisors, key=lambda supervisor: (supervisor.ready, not supervisor.outage))
        return await best.ask(question)
