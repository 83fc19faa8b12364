"""The tensors, computations and modules that a client holds: renews those in use and frees those that were dropped."""

import math
import os
import threading
import time
from collections import deque

from tensorpier._calls import Dialect
from tensorpier._plans import Plan, Send
from tensorpier._retries import Attempts
from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.documents import Renewal
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.leased_uploads import is_leased_name
from tensorpier.protocol.residency import MAX_RENEWALS

_RENEWALS_PER_LEASE = 3
# A finalizer may run anywhere, so it wakes nobody; the keeper looks this often instead.
_TICK_SECONDS = 0.25
_RETRY_SECONDS = 1.0
_UPKEEP_TIMEOUT_SECONDS = 10.0
_FREES_IN_A_ROW = 64
_GONE = (Cause.NOT_FOUND, Cause.EVICTED, Cause.STALE_HANDLE)


class Leases:
    """One client's leases. Their keeper, a thread or a task, repeats `upkeep` while `keeper_is_needed`."""

    def __init__(self, dialect: Dialect) -> None:
        self.process = os.getpid()
        self.closed = threading.Event()
        self._dialect = dialect
        self._held: set[str] = set()
        self._dropped: deque[str] = deque()
        self._interval = self._renew_at = math.inf
        self._has_keeper = False
        self._lock = threading.Lock()

    def hold(self, handle: str, lease_seconds: float) -> bool:
        """Returns whether the caller must start a keeper."""
        with self._lock:
            self._held.add(handle)
            self._interval = lease_seconds / _RENEWALS_PER_LEASE
            self._renew_at = min(self._renew_at, time.monotonic() + self._interval)
            had_keeper, self._has_keeper = self._has_keeper, True
        return not had_keeper

    def drop(self, handle: str) -> None:
        """Safe in a finalizer: it takes no lock and does no I/O."""
        if handle in self._held:
            self._dropped.append(handle)

    def drop_modules(self) -> None:
        """No other client can call them, so they end with this one."""
        self._dropped.extend(filter(is_leased_name, self._held.copy()))

    def keeper_is_needed(self) -> bool:
        """Whether any lease is left. If not, the keeper must end, so that an unclosed client can be collected."""
        with self._lock:
            self._has_keeper = bool(self._held) and not self.closed.is_set()
            return self._has_keeper

    def pause(self) -> float:
        """How long the keeper may sleep."""
        return 0.0 if self._dropped else max(0.0, min(_TICK_SECONDS, self._renew_at - time.monotonic()))

    def upkeep(self) -> Plan[None]:
        if time.monotonic() >= self._renew_at:
            yield from self._renew()
        # Renewals must not wait long behind frees, which are only a courtesy.
        yield from self.free_dropped(min(self._interval, _UPKEEP_TIMEOUT_SECONDS))

    def free(self, handle: str, attempts: Attempts) -> Plan[None]:
        self._held.discard(handle)
        try:
            free = self._dialect.free_computation if is_computation_id(handle) else self._dialect.free_tensor
            yield Send(self._dialect.unload(handle) if is_leased_name(handle) else free(handle), attempts)
        except OdlaError as error:
            if error.cause not in _GONE:
                raise

    def free_dropped(self, seconds: float | None, limit: float = _FREES_IN_A_ROW) -> Plan[None]:
        """Gives up at the first failure: what is not freed goes when its lease runs out."""
        attempts = Attempts(seconds, retries=0)
        try:
            while limit > 0:
                limit -= 1
                yield from self.free(self._dropped.popleft(), attempts)
        except (IndexError, OdlaError):
            return

    def _renew(self) -> Plan[None]:
        with self._lock:
            ids, self._renew_at = list(self._held), math.inf
        started = time.monotonic()
        try:
            for first in range(0, len(ids), MAX_RENEWALS):
                # A connection that has gone silent must leave time for another try within the lease.
                attempts = Attempts(min(self._interval, _UPKEEP_TIMEOUT_SECONDS), retries=0)
                renewal: Renewal = yield Send(self._dialect.renew_tensors(ids[first : first + MAX_RENEWALS]), attempts)
                self._held.difference_update(renewal["gone"])
                self._interval = renewal["lease_seconds"] / _RENEWALS_PER_LEASE
            wait = self._interval
        except OdlaError:
            wait = min(self._interval / _RENEWALS_PER_LEASE, _RETRY_SECONDS)
        with self._lock:
            self._renew_at = min(self._renew_at, started + wait)
