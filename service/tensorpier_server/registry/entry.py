"""A model's entry in the registry."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from tensorpier.protocol.documents import ModelState
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import Version, as_refusal

ON_FIRST_USE = "loads on first use"


@dataclass
class ModelEntry:
    """One model name, with its serving versions, its failed ones, and the loads that are under way."""

    name: str
    serving: dict[str, Version] = field(default_factory=dict)  # by version, in rising order
    failures: dict[str, OdlaError] = field(default_factory=dict)  # by version; "" where none was found
    counters: dict[str, Counters] = field(default_factory=lambda: defaultdict(Counters))
    changes: set[asyncio.Task[None]] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def find(self, version: str = "") -> Version:
        """The named version, or the highest one that is serving."""
        if self.serving and not version:
            return next(reversed(self.serving.values()))
        if version in self.serving:
            return self.serving[version]
        if self.changes:
            raise Cause.UNAVAILABLE.error(f"model {self.name!r} is still loading")
        if failure := self.failures.get(version) or (not self.serving and next(iter(self.failures.values()), None)):
            raise as_refusal(failure)
        if self.serving:
            versions = ", ".join(self.serving)
            raise Cause.NOT_FOUND.error(f"model {self.name!r} has no version {quoted(version)}; it has {versions}")
        raise Cause.NOT_FOUND.error(f"model {self.name!r} is not loaded; load it to use it")

    async def find_once_loaded(self, version: str) -> Version:
        """Like `find`, but first waits for the loads under way, if the version depends on them."""
        if self.changes and not (version in self.serving or (self.serving and not version)):
            await asyncio.wait(self.changes)
        return self.find(version)

    def runs_on_host(self, version: str) -> bool:
        """Whether the version that `find` gives is on the host worker. False if there is none."""
        found = self.serving.get(version or next(reversed(self.serving), ""))
        return found is not None and found.on_host

    def replace(self, serving: dict[str, Version]) -> None:
        """Makes these the serving versions, and retires the others."""
        for number, version in self.serving.items():
            if serving.get(number) is not version:
                version.retire()
        for version in serving.values():
            version.on_failure = self._drop
        self.serving = serving

    def states(self) -> list[ModelState]:
        reasons = {key: str(error) for key, error in self.failures.items()}
        reasons |= {key: "" if found.loaded else ON_FIRST_USE for key, found in self.serving.items()}
        if not reasons or (self.changes and not self.serving):
            reasons = dict.fromkeys(self.counters or [""], "loading" if self.changes else "unloaded")
        return [
            {
                "name": self.name,
                "version": version,
                "state": "READY" if version in self.serving else "UNAVAILABLE",
                "reason": reasons[version],
            }
            for version in sorted(reasons, key=lambda version: int(version or 0))
        ]

    def _drop(self, version: Version, error: OdlaError) -> None:
        if self.serving.get(version.number) is version:
            self.serving.pop(version.number).retire()
            self.failures[version.number] = error
