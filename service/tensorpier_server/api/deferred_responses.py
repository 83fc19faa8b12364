"""Answers that were too large for the reply to their call, and wait for their caller to collect them."""

import asyncio
import secrets
from typing import NamedTuple

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.running import Response
from tensorpier_server.tenants.in_flight import ByteReservation, BytesInFlight

# How long a drain stays open for a caller to come back.
_DRAIN_SECONDS = 2.0


class _Held(NamedTuple):
    answer: Response
    reservation: ByteReservation
    expiry: asyncio.TimerHandle


class DeferredResponses:
    """Each counts as in flight."""

    def __init__(self, in_flight: BytesInFlight, drain_tracker: DrainTracker) -> None:
        self._in_flight = in_flight
        self._acceptance = drain_tracker
        self._held: dict[str, _Held] = {}

    def hold(self, answer: Response, size: int, reservation: ByteReservation) -> str:
        """Takes over from its call's claim. Returns the id to collect it by."""
        reservation.release()
        own, held_as = ByteReservation(self._in_flight, reservation.caller, size), secrets.token_hex(16)
        loop = asyncio.get_running_loop()
        self._held[held_as] = _Held(answer, own, loop.call_later(STALL_SECONDS, self._drop, held_as))
        self._acceptance.linger(_DRAIN_SECONDS)
        return held_as

    def collect(self, held_as: str, reservation: ByteReservation) -> Response:
        held = self._held.get(held_as)
        if held is None or held.reservation.caller.tenant is not reservation.caller.tenant:
            raise Cause.NOT_FOUND.error(f"no result is held as {quoted(held_as)}; each waits for {STALL_SECONDS:g} s")
        self._drop(held_as)
        reservation.grow(held.reservation.size)
        return held.answer

    def _drop(self, held_as: str) -> None:
        _, reservation, expiry = self._held.pop(held_as)
        expiry.cancel()
        reservation.release()
