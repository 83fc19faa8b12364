"""Bars a principal from a target with which it keeps crashing or hanging the worker."""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.tracing import fault
from tensorpier_server.spec.jobs import Target
from tensorpier_server.tenants.tenant import Caller, Tenant

_OFFENCES = 3
HANG_WEIGHT = 0.625  # for a run that obeys its interrupt, and so costs no restart: five of them will do
# So does a crash that a request had to itself, but for which it cannot be rerun. Otherwise those would have no end.
UNPROVEN_WEIGHT = HANG_WEIGHT

log = logging.getLogger(__name__)


@dataclass
class _Record:
    caller: Caller
    offences: float = 0
    until: float = 0.0  # when it is forgotten


class Quarantine:
    """Targets go by their label, so that a model's record outlasts its eviction, its versions and a new upload."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._records: dict[tuple[Hashable, str], _Record] = {}

    def __bool__(self) -> bool:
        return bool(self._records)

    def record(self, caller: Caller, target: Target, seconds: float, weight: float, request_id: str = "") -> None:
        now = self._clock()
        self._records = {key: record for key, record in self._records.items() if record.until > now}
        record = self._records.setdefault((caller.principal, target.label), _Record(caller))
        record.offences += weight
        record.until = now + seconds
        outcome = f"it is quarantined for {seconds:g} s" if record.offences >= _OFFENCES else "it is noted"
        noted = fault("quarantine" if record.offences >= _OFFENCES else "offence", caller.tenant, request_id)
        log.warning("%s crashed or hung the worker with %s; %s", caller.label, target.label, outcome, extra=noted)

    def refusal(self, caller: Caller, target: Target) -> OdlaError | None:
        record = self._records.get((caller.principal, target.label))
        if record is None or not self._in_force(record):
            return None
        return Cause.OUT_OF_SERVICE.error(
            f"{target.label} is quarantined for {caller.label}, whose requests keep crashing or hanging; "
            f"that ends in {math.ceil(record.until - self._clock())} s (quarantine_seconds)"
        )

    def barred(self, tenant: Tenant) -> list[str]:
        records = self._records.items()
        return sorted({key[1] for key, record in records if record.caller.tenant is tenant and self._in_force(record)})

    def lift(self, label: str) -> None:
        self._records = {key: record for key, record in self._records.items() if key[1] != label}

    def _in_force(self, record: _Record) -> bool:
        return record.offences >= _OFFENCES and self._clock() < record.until
