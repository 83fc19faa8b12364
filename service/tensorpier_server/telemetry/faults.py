"""The latest faults, taken from the log records that are marked as one."""

import logging
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from tensorpier.protocol.overview import Fault
from tensorpier_server.tenants.tenant import Tenant

# Of each kind, so that one tenant's bad uploads cannot push a worker's death out of sight.
_KEPT = 20
_LONGEST_MESSAGE = 500
# Kinds that every tenant may see: they affect all callers.
_PUBLIC = ("worker_death", "frontend_death")


class _Kept(NamedTuple):
    fault: Fault
    tenant: str | None


class Faults(logging.Handler):
    """A log handler that counts faults by kind, and keeps the latest of each for the live view."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._latest: defaultdict[str, deque[_Kept]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", {})
        if kind := fields.get("fault"):
            fault: Fault = {
                "time": record.created,
                "kind": kind,
                "message": record.getMessage()[:_LONGEST_MESSAGE],
                "request_id": fields.get("request_id") or "",
            }
            self.counts[kind] += 1
            self._latest[kind].append(_Kept(fault, fields.get("tenant")))

    def latest(self, only: Tenant | None) -> list[Fault]:
        """The newest first: all of them, or those that this tenant may know of.

        Callers without a key are strangers to one another, and a fault names its caller.
        """
        faults = [
            fault
            for kind, kept in self._latest.items()
            for fault, tenant in kept
            if only is None or kind in _PUBLIC or (only.keyed and tenant == only.name)
        ]
        return sorted(faults, key=lambda fault: -fault["time"])
