"""Finds out whether the server is on this host, and keeps connections to it."""

import contextlib
import math
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from tensorpier._calls import Dialect
from tensorpier._plans import Plan, Send
from tensorpier._results import Outputs
from tensorpier._retries import Attempts
from tensorpier._work import Work
from tensorpier.protocol.documents import LocalOffer
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.local import host_id

if TYPE_CHECKING:
    from tensorpier._local.connection import Connection

_ASKING_SECONDS = 5.0
_FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 600.0
_PASSING = (Cause.UNAVAILABLE, Cause.QUEUE_FULL, Cause.TIMEOUT, Cause.UNAUTHENTICATED)


class LocalPool:
    """Idle connections to the local socket. It needs no lock: whoever takes one out of the deque owns it."""

    def __init__(self, dialect: Dialect, wanted: bool) -> None:
        self._dialect = dialect
        self._idle: deque[Connection] = deque()
        self._ask_at = -math.inf if wanted else math.inf
        self._wait = _FIRST_WAIT_SECONDS

    def call(self, work: Work, attempts: Attempts) -> Plan[Outputs[Any] | None]:
        """The call's outputs, or None if the server has not been given it, so that it may take the network."""
        idle = self._idle
        connection = self._take() or (yield from self._connect(attempts))
        if connection is None:
            return None
        try:
            return (yield from connection.call(work, attempts))
        finally:
            if connection.reusable and idle is self._idle:
                idle.append(connection)
            else:
                connection.close()

    def disconnect(self) -> None:
        """Close the idle connections. Those in use are closed as their calls end."""
        idle, self._idle = self._idle, deque()
        with contextlib.suppress(IndexError):
            while True:
                idle.pop().close()

    def _take(self) -> "Connection | None":
        idle = self._idle
        with contextlib.suppress(IndexError):
            while idle[0].is_stale():
                idle.popleft().close()
            while not (newest := idle.pop()).is_open():
                newest.close()
            return newest
        return None

    def _connect(self, attempts: Attempts) -> Plan["Connection | None"]:
        """Connect with a ticket that comes over the network, so that TLS and any gateway vouch for both sides."""
        if time.monotonic() < self._ask_at:
            return None
        if not (host := host_id()):
            self._ask_at = math.inf
            return None
        brief = attempts.single(_ASKING_SECONDS)
        try:
            offer: LocalOffer = yield Send(self._dialect.offer_local(host), brief)
            if not offer["socket"]:
                self._ask_at = math.inf
                return None
            # Imported here, as it brings protobuf to a client that may speak only HTTP.
            from tensorpier._local.connection import connect

            connection = yield from connect(offer, brief)
        except (OdlaError, OSError) as failure:
            # The socket fails when the process behind it has just died, and another soon takes its place.
            if isinstance(failure, OSError) or failure.cause in _PASSING:
                self._put_off()
            else:
                self._ask_at = time.monotonic() + _LONGEST_WAIT_SECONDS
            return None
        self._wait = _FIRST_WAIT_SECONDS
        return connection

    def _put_off(self) -> None:
        if (now := time.monotonic()) >= self._ask_at:  # calls that fail together count once
            self._ask_at, self._wait = now + self._wait, min(2 * self._wait, _LONGEST_WAIT_SECONDS)
