"""A model's entry in the registry."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensorpier.protocol.documents import PINNED, ModelState
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import Version, as_refusal

ON_FIRST_USE = "loads on first use"
UNLOADED = "unloaded"


def unknown_model(name: str, what: str) -> OdlaError:
    """In Triton's words, which clients match on."""
    return Cause.NOT_FOUND.error(f"Request for unknown model: {quoted(name)} {what}")


@dataclass
class ModelEntry:
    """One model name, with its serving versions, its failed ones, and the loads that are under way."""

    name: str
    serving: dict[str, Version] = field(default_factory=dict)  # by version, in rising order
    failures: dict[str, OdlaError] = field(default_factory=dict)  # by version; "" where none was found
    counters: dict[str, Counters] = field(default_factory=lambda: defaultdict(Counters))
    changes: set[asyncio.Task[None]] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_pinned: bool = False  # by an admin, to the version that it serves
    # The highest version, if it has served and then failed. A lower one must not answer in its place unasked.
    _lost: str = ""
    _replacing: bool = False

    def find(self, version: str = "") -> Version:
        """The named version, or the highest one that is serving."""
        version = version or self._lost
        if self.serving and not version:
            return next(reversed(self.serving.values()))
        if version in self.serving:
            return self.serving[version]
        if self.changes:
            raise Cause.UNAVAILABLE.error(f"model {self.name!r} is still loading")
        if failure := self.failures.get(version) or (not self.serving and next(iter(self.failures.values()), None)):
            raise as_refusal(failure)
        shown = quoted(version).strip("'") if version.isdecimal() else quoted(version)
        if self.serving:
            versions = ", ".join(self.serving)
            raise unknown_model(self.name, f"version {shown} is not found; it has {versions}")
        state = f"version {shown} is not at ready state" if version else "has no available versions"
        raise unknown_model(self.name, f"{state}; it is not loaded, so load it to use it")

    async def find_once_loaded(self, version: str) -> Version:
        """Like `find`, but first waits for the loads under way, if the version depends on them."""
        if self.changes:
            found = self._serving(version)
            # One that is being replaced may have given its room to its successor, and should not take it back.
            if found is None or (self._replacing and found.loaded is None):
                await asyncio.wait(self.changes)
        return self.find(version)

    def runs_on_host(self, version: str) -> bool:
        """Whether the version that `find` gives is on the host worker. False if there is none."""
        found = self._serving(version)
        return found is not None and found.on_host

    @contextmanager
    def replacing(self) -> Iterator[None]:
        self._replacing = True
        try:
            yield
        finally:
            self._replacing = False

    def replace(self, serving: dict[str, Version], failures: dict[str, OdlaError]) -> None:
        """Makes these the serving versions, and retires the others."""
        for number, version in self.serving.items():
            if serving.get(number) is not version:
                version.retire()
        for version in serving.values():
            version.on_failure = self._drop
        self.serving, self.failures = dict(sorted(serving.items(), key=lambda item: int(item[0]))), failures
        if self._lost not in failures or any(int(number) >= int(self._lost) for number in serving):
            self._lost = ""

    def states(self) -> list[ModelState]:
        reasons = {key: str(error) for key, error in self.failures.items()}
        when_loaded = PINNED if self.is_pinned else ""
        reasons |= {key: when_loaded if found.loaded else ON_FIRST_USE for key, found in self.serving.items()}
        ready = set(self.serving)
        for key, found in self.serving.items():
            try:
                found.steps()
            except OdlaError as error:
                reasons[key] = str(error)
                ready.remove(key)
        if not reasons or (self.changes and not self.serving):
            reasons = dict.fromkeys(self.counters or [""], "loading" if self.changes else UNLOADED)
        return [
            {
                "name": self.name,
                "version": version,
                "state": "READY" if version in ready else "UNAVAILABLE",
                "reason": reasons[version],
            }
            for version in sorted(reasons, key=lambda version: int(version or 0))
        ]

    def _serving(self, version: str) -> Version | None:
        return self.serving.get(version or self._lost or next(reversed(self.serving), ""))

    def _drop(self, version: Version, error: OdlaError) -> None:
        if self.serving.get(version.number) is version:
            if version.has_served and self._serving("") is version:
                self._lost = version.number
            self.serving.pop(version.number).retire()
            self.failures[version.number] = error
