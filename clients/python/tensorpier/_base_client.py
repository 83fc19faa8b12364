"""What the blocking and the asyncio client share: their settings, and all that needs no waiting."""

import math
import os
from abc import ABC, abstractmethod
from types import EllipsisType
from typing import Any

from tensorpier._calls import Call, Kept
from tensorpier._connect import DEFAULT_TIMEOUT, DEFAULT_URL, Wire, wire_for
from tensorpier._leases import Leases
from tensorpier._plans import Plan, Send
from tensorpier._resident import Handle
from tensorpier._results import Outputs
from tensorpier._retries import Attempts, Timeout
from tensorpier._tls import File

CLOSING_SECONDS = 1.0


class BaseClient(ABC):
    _handle_type: type[Handle[Any]]

    def __init__(
        self,
        url: str = DEFAULT_URL,
        key: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int | None = None,
        name: str | None = None,
        ca_file: File = None,
        cert_file: File = None,
        key_file: File = None,
    ) -> None:
        wire = wire_for(url, key, name, ca_file, cert_file, key_file)
        self._dialect = wire.dialect
        self._timeout = timeout
        self._retries = retries
        self._leases = Leases(self._dialect)
        self._open(wire)

    @abstractmethod
    def _open(self, wire: Wire) -> None: ...

    @abstractmethod
    def _start_keeper(self, leases: Leases) -> None: ...

    def _attempts(self, timeout: Timeout) -> Attempts:
        return Attempts(self._timeout if isinstance(timeout, EllipsisType) else timeout, self._retries)

    def _keep(self, call: Call[Outputs[Any]], attempts: Attempts) -> Plan[Outputs[Any]]:
        """Make a call whose outputs stay on the server, and give each its handle."""
        leases = self._own_leases()
        # A loop that drops tensors as it makes them would otherwise outrun the keeper, and fill its quota.
        yield from leases.free_dropped(attempts.time_left())
        outputs: Outputs[Any] = yield Send(call, attempts)
        kept: Kept
        for name, kept in outputs.items():
            outputs[name] = self._handle_type(kept, self, leases)
            if leases.hold(kept.id, kept.lease_seconds):
                self._start_keeper(leases)
        return outputs

    def _end_leases(self) -> Plan[None]:
        """Stop renewing, and free only what was already dropped."""
        leases = self._own_leases()
        if not leases.closed.is_set():
            leases.closed.set()
            yield from leases.free_dropped(CLOSING_SECONDS, limit=math.inf)

    def _own_leases(self) -> Leases:
        if self._leases.process != os.getpid():  # after a fork, the parent's tensors are not ours to free
            self._leases = Leases(self._dialect)
        return self._leases
