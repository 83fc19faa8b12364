"""Works out whose call a Python model is making. It never guesses between tenants."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from tensorpier_server.ipc.instance_messages import UNHEARD
from tensorpier_server.scheduler.instances.runs import OpenRequest, Run
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy

# The caller of what a model calls before its first request, as in a warm-up.
SERVER = Caller(Tenant("(server)", TenantPolicy(max_queue=1, max_queue_bytes=1)), "")
_CALLERS_REMEMBERED = 1024


class Owners(NamedTuple):
    """The requests that a call may be for, oldest first."""

    requests: list[OpenRequest]
    caller: Caller | None  # None if it could be more than one tenant's
    is_anonymous: bool = False  # its thread works for no batch in particular


class Callers:
    """Who sent an instance's recent requests, as a thread may go on calling after its request's last response."""

    def __init__(self) -> None:
        self._since: deque[tuple[int, Caller]] = deque(maxlen=_CALLERS_REMEMBERED)  # with the first id of each

    def note(self, request_id: int, caller: Caller) -> None:
        if not self._since or self._since[-1][1] != caller:
            self._since.append((request_id, caller))

    def owners(self, named: tuple[int, ...], opened: Mapping[int, OpenRequest], running: Run | None) -> Owners:
        """`named` are the ids that the call's thread works for. Cancelled requests count until they close."""
        if requests := [opened[number] for number in sorted(named) if number in opened]:
            return Owners(requests, _sole_caller([each.entry.item.caller for each in requests]))
        requests = [each for each in opened.values() if each.run is running or each.run.timing is not None]
        callers = [each.entry.item.caller for each in requests]
        if ended := [caller for number in named if number != UNHEARD and (caller := self._caller_of(number))]:
            # Either late work for those, or a thread that one of them started and that now serves others.
            caller = _sole_caller(callers + ended)
            return Owners(requests if caller else [], caller)
        if not requests:
            return Owners([], self._since[-1][1] if self._since else SERVER)
        return Owners(requests, _sole_caller(callers), is_anonymous=True)

    def _caller_of(self, request_id: int) -> Caller | None:
        return next((caller for first, caller in reversed(self._since) if first <= request_id), None)


def _sole_caller(callers: list[Caller]) -> Caller | None:
    return callers[0] if all(each.tenant is callers[0].tenant for each in callers) else None
