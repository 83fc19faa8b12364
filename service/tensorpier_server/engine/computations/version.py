"""A computation in a model's place. It is checked once, and its constants hold their room until it goes."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from tensorpier_server.engine.computations.computation import Computation
from tensorpier_server.executor.budget import EvictionPriority
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import ModelLoadContext, Version


class ComputedVersion(Version):
    """A model version that is a computation.

    It is never evicted: a request pins it while a step's model waits for room, which could then be for ever.
    """

    def __init__(
        self,
        load_context: ModelLoadContext,
        name: str,
        number: str,
        counters: Counters,
        build: Callable[[], Awaitable[Computation]],
    ) -> None:
        super().__init__(load_context, name, number, Path(), ModelConfig(), counters)
        self.rank = EvictionPriority.PINNED
        self._build = build

    async def load(self, only_if_free: bool = False, replacing: Version | None = None) -> None:
        """It borrows the room of the version that it is `replacing`, as a model does."""
        computation = await self._build()
        del self._build  # it may hold the request that brought the constants
        self.size = computation.constants.size
        self.budget.check_fits("its constants are", self.size)
        if replacing is not None:
            replacing.budget.leave(replacing)
        try:
            if self.size:
                await self.budget.enter(self)
        except BaseException:
            if replacing is not None and replacing.loaded is not None:
                replacing.budget.add(replacing)
            raise
        self.loaded = self.known = computation

    def _unload(self) -> None:
        if isinstance(self.loaded, Computation):
            self.loaded.constants.leave_devices()
        self.loaded = None
        self.budget.leave(self)
