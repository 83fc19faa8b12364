"""What the blocking and the asyncio client share: their settings, and all that needs no waiting."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any
from weakref import WeakSet

from tensorpier import _requests
from tensorpier._calls import Kept
from tensorpier._connect import DEFAULT_TIMEOUT, DEFAULT_URL, Wire, wire_for
from tensorpier._leases import Leases
from tensorpier._map.flow import Flow
from tensorpier._plans import Plan, Send
from tensorpier._requests import Parameters, Version
from tensorpier._resident import Handle
from tensorpier._results import Outputs
from tensorpier._retries import Attempts, Timeout
from tensorpier._routes import Routes
from tensorpier._streams import Stream
from tensorpier._text import TextCall
from tensorpier._tls import File
from tensorpier._work import Work
from tensorpier.protocol.tensors import Array

CLOSING_SECONDS = 1.0
_YEAR_SECONDS = 365 * 24 * 3600  # timers overflow not far beyond


class BaseClient(ABC):
    """A client's settings, and its calls as plans, which a subclass runs by blocking or by awaiting."""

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
        shared_memory: bool = True,
    ) -> None:
        wire = wire_for(url, key, name, ca_file, cert_file, key_file)
        self._dialect = wire.dialect
        self._timeout = timeout
        self._retries = retries
        self._leases = Leases(self._dialect)
        self._routes = Routes(self._dialect, shared_memory)
        self._flows: WeakSet[Flow] = WeakSet()
        self._open(wire)

    @abstractmethod
    def _open(self, wire: Wire) -> None: ...

    @abstractmethod
    def _start_keeper(self, leases: Leases) -> None: ...

    @abstractmethod
    def _handle(self, kept: Kept, leases: Leases, residency: str) -> Handle: ...

    def _attempts(self, timeout: Timeout) -> Attempts:
        return Attempts(self._seconds(timeout), self._retries)

    def _seconds(self, timeout: Timeout) -> float | None:
        seconds = self._timeout if isinstance(timeout, EllipsisType) else timeout
        return None if seconds is None or seconds > _YEAR_SECONDS else seconds

    def _infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None,
        version: Version,
        priority: int,
        keep: bool | str,
        parameters: Parameters,
        attempts: Attempts,
    ) -> Plan[Outputs[Any]]:
        """`parameters` have been checked."""
        work = yield from self._work(model, inputs, outputs, version, priority, keep, parameters, attempts)
        return (yield from self._carry(work, attempts))

    def _work(
        self,
        model: str,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None,
        version: Version,
        priority: int,
        keep: bool | str,
        parameters: Parameters,
        attempts: Attempts,
    ) -> Plan[Work]:
        with_inputs, metadata = _requests.infer(model, version, outputs, priority, keep, parameters), None
        if _requests.needs_metadata(inputs):
            metadata = yield Send(self._dialect.model_metadata(model, _requests.version_text(version)), attempts)
        return with_inputs(inputs, metadata)

    def _stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None,
        version: Version,
        priority: int,
        parameters: Parameters,
        timeout: float | None,
    ) -> Plan[Stream]:
        """Without a `timeout`, the client's own bounds only the retries."""
        attempts = self._attempts(... if timeout is None else timeout)
        work = yield from self._work(model, inputs, outputs, version, priority, False, parameters, attempts)
        attempts.at_most_once = work.in_sequence or not self._routes.resending.is_safe(work)
        return Stream(*self._dialect.stream(work), attempts, is_timed=timeout is not None)

    def _infer_text(self, model: str, call: TextCall, version: Version, priority: int, timeout: Timeout) -> Plan[Array]:
        attempts = self._attempts(timeout)
        outputs = yield from self._infer(
            model, call.inputs, [call.output], version, priority, False, call.parameters, attempts
        )
        values: Array = outputs[call.output][0] if call.is_lone else outputs[call.output]
        return values

    def _carry(self, work: Work, attempts: Attempts) -> Plan[Outputs[Any]]:
        if not work.keep:
            return (yield from self._routes.carry(work, attempts))
        yield from self._before_keeping(attempts)
        return self._adopt(work.keep, (yield from self._routes.carry(work, attempts)))

    def _before_keeping(self, attempts: Attempts) -> Plan[None]:
        """Free dropped tensors first, or a loop that makes and drops them could fill its quota between upkeeps."""
        yield from self._own_leases().free_dropped(attempts.time_left())

    def _adopt(self, residency: str, outputs: Outputs[Any]) -> Outputs[Any]:
        """Give each output that stayed on the server its handle."""
        leases = self._own_leases()
        kept: Kept
        for name, kept in outputs.items():
            outputs[name] = self._handle(kept, leases, residency)
            if leases.hold(kept.id, kept.lease_seconds):
                self._start_keeper(leases)
        return outputs

    def _end_calls(self) -> None:
        for flow in list(self._flows):
            flow.close()
        self._routes.local.disconnect()

    def _end_leases(self) -> Plan[None]:
        """Stop renewing, and free only remote modules and what was already dropped."""
        leases = self._own_leases()
        if not leases.closed.is_set():
            leases.closed.set()
            leases.drop_modules()
            yield from leases.free_dropped(CLOSING_SECONDS, limit=math.inf)

    def _own_leases(self) -> Leases:
        if self._leases.process != os.getpid():  # after a fork, the parent's tensors are not ours to free
            self._leases = Leases(self._dialect)
        return self._leases
