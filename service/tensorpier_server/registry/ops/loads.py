"""Loads an op's runner into the workers on its first use."""

import asyncio

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.spec.load_specs import LoadSpec, RunnerLoader


class OpLoad:
    """One load for all who wait for it. Cancelling a wait does not cancel it."""

    def __init__(self, loader: RunnerLoader, key: str, spec: LoadSpec) -> None:
        self.done = False
        self._loader, self._key, self._spec = loader, key, spec
        self._loading: asyncio.Task[OdlaError | None] | None = None

    async def wait(self) -> None:
        if self.done:
            return
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
        if failure := await asyncio.shield(self._loading):
            raise failure.cause.error(f"{self._key} could not be loaded: {failure}")

    async def _load(self) -> OdlaError | None:
        try:
            await self._loader.load(self._key, self._spec, self._lost, proven=True, urgent=False)
        except OdlaError as failure:
            return failure
        finally:
            self._loading = None
        self.done = True
        return None

    def _lost(self, reason: OdlaError) -> None:
        """A restart could not restore it, so the next request loads it again."""
        self.done = False
