"""The life cycle of a request, which is the same on every transport."""

import asyncio
import re
import time
from collections.abc import Awaitable, Coroutine, Mapping
from typing import Any, Self, TypeVar

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.headers import TRACEPARENT, TRACESTATE
from tensorpier_server.api.late_refusals import LATE_REFUSALS
from tensorpier_server.api.rules import request_too_large
from tensorpier_server.common import tracing
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.engine.engine import Engine
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.request_context import CANCELLED, RequestContext
from tensorpier_server.tenants.tenant import NOBODY, Caller
from tensorpier_server.tenants.timeline import Timeline
from tensorpier_server.tenants.turns import TURNS

_Result = TypeVar("_Result")

CLIENT_NAME_LENGTH = 128
# A client's request id is repeated in headers and log lines as it is.
_SAFE_ID = re.compile(r"[A-Za-z0-9_.:;=+/@|{}-]{1,128}")


class RequestScope:
    """Opens and closes a request's context.

    A transport calls `admit`, then `run` with the request's handler, then `end` or `fail` when it has the outcome, then
    `close` when the response has left. Only the first outcome counts, and a scope that is closed without one counts as
    cancelled, so every path needs only to reach `close`. A `with` block does that.
    """

    __slots__ = ("_engine", "context")

    def __init__(self, engine: Engine, frontend: str, route: str, given_id: str = "", is_probe: bool = False) -> None:
        self._engine = engine
        self.context = context = RequestContext(NOBODY, time.perf_counter())
        context.frontend, context.route, context.is_probe = frontend, route, is_probe
        if given_id:
            self.use_id(given_id)
        if (engine.is_traced or engine.settings.access_log) and not is_probe:
            context.timeline = Timeline(engine.is_traced)

    def use_id(self, given_id: str) -> None:
        if _SAFE_ID.fullmatch(given_id):
            self.context.known_id = given_id

    def join_trace(self, operation: str, fields: Mapping[str, str]) -> None:
        """Name the request's span, and find its parent among its headers, which are `fields`."""
        context = self.context
        context.operation = operation
        context.traceparent, context.tracestate = fields.get(TRACEPARENT, ""), fields.get(TRACESTATE, "")

    def admit(self, authorization: bytes, client: str, size: int, arrived: bool = True) -> None:
        """Authenticate the request, check its size, and reserve its bytes, which may not have `arrived` yet."""
        self.admit_caller(Caller(self._engine.identify(authorization), client[:CLIENT_NAME_LENGTH]), size, arrived)

    def admit_caller(self, caller: Caller, size: int, arrived: bool = True) -> None:
        """`admit`, for a request whose key has been checked already."""
        engine, context = self._engine, self.context
        context.caller = caller
        if size > engine.max_request:
            raise request_too_large(str(size), engine.max_request)
        # Without a key, a stated size reserves nothing: under many names, headers alone would take all the room.
        context.reservation = ByteReservation(engine.in_flight, caller, size if arrived or caller.tenant.keyed else 0)

    def activate(self) -> RequestContext:
        """From here on, the log records of this task name the request."""
        tracing.current.set(self.context)
        return self.context

    def run(self, handler: Coroutine[Any, Any, _Result], in_order: bool = False) -> Awaitable[_Result]:
        """Await the request's handler in its sender's turns of the event loop.

        If the deadline passes or the task is cancelled before the first turn, this raises and the handler never starts.
        A request of a stream is `in_order`: it starts before those behind it even under overload.
        """
        context = self.context
        caller = context.caller
        if caller is NOBODY and context.is_probe:  # so that health checks do not wait behind wrong keys or scrapes
            caller = Caller(NOBODY.tenant, context.route)
        return TURNS.run(caller, handler, context, in_order)

    def end(self, error: OdlaError | None = None) -> None:
        """Count and log the request's outcome."""
        if not (context := self.context).ended:
            context.ended = True
            if error is not None and error.cause is Cause.TIMEOUT:
                lasted = time.perf_counter() - context.opened_at
                TURNS.missed(context.caller, min(lasted, context.timeout or lasted))
            self._engine.record(context, error)

    def fail(self, failure: Exception) -> OdlaError:
        """End the request with this failure, and return what the client may be told of it."""
        self.activate()
        self.end(error := to_client_error(failure))
        return error

    async def hold_if_late(self, error: OdlaError) -> None:
        """Await this before a lone request's error is sent. Under overload, one due to its deadline may wait."""
        is_late = error.cause in (Cause.TIMEOUT, Cause.QUEUE_FULL) and self.context.timeout is not None
        if is_late and (seconds := LATE_REFUSALS.delay_for(self.context.caller)):
            self.end(error)
            self.context.reservation.release()
            await asyncio.sleep(seconds)

    def close(self) -> None:
        self.end(CANCELLED)
        self.context.reservation.release()
        self.context.payloads = None

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
