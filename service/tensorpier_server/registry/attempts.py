"""What each model's latest load read, so that it can be repeated if it caught the files half way through a copy."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.file_changes import Stamps, changed_at, stamp
from tensorpier_server.registry.snapshots import Original
from tensorpier_server.store.database import ModelChoice

# A load that failed for a passing reason, such as a full disk, is tried again after this many looks at its files.
_LOOKS_BETWEEN_RETRIES = 10
# The longest pause of a copy that a load which nobody asked for allows for.
_COPY_PAUSE_SECONDS = 60.0


@dataclass(eq=False)
class Attempt:
    """One load of a model, whether it succeeded or failed."""

    entry: ModelEntry
    choice: ModelChoice
    was_asked_for: bool
    is_owed: bool  # an admin asked for it, or for one that it repeats, and no version has loaded since
    began: float = field(default_factory=time.monotonic)
    stamps: Stamps = field(default_factory=dict)  # from before the load
    originals: list[Original] = field(default_factory=list)
    error: OdlaError | None = None  # where no version was found
    calls_models: bool = False
    is_outdated: bool = False  # what it loaded was only a stage of a copy
    _last_seen: Stamps | None = None
    _looks: int = 0

    @property
    def failures(self) -> Collection[OdlaError]:
        return [self.error] if self.error else list(self.entry.failures.values())

    def is_worth_repeating(self, first_start: float) -> bool:
        """Whether its files have changed and then come to rest. This blocks.

        An admin asks for a load once a copy is whole. A restart, a retry or a first use may come during one, and then
        load new weights with old ones. So if it found files that had just changed, it follows their next change too.
        """
        read = self.stamps | {path: found for each in self.originals for path, found in list(each.stamps.items())}
        failures, newest = self.failures, max(map(changed_at, read.values()), default=0.0)
        may_be_a_stage = not self.was_asked_for and newest > max(first_start, time.time() - _COPY_PAUSE_SECONDS)
        if not (failures or may_be_a_stage):
            return False
        before, self._last_seen = self._last_seen, {path: stamp(path) for path in read}
        self._looks += 1
        if self._last_seen != before:
            return False
        self.is_outdated = before != read and not failures
        is_due = self._looks >= _LOOKS_BETWEEN_RETRIES and any(each.cause is Cause.UNAVAILABLE for each in failures)
        return before != read or is_due
