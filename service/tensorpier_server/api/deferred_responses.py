"""Answers that were too large for the reply to their call, and wait for their caller to collect them."""

import asyncio
import secrets
from typing import NamedTuple

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Response
from tensorpier_server.tenants.in_flight import ByteReservation

# How long a drain stays open for a caller to come back.
_DRAIN_SECONDS = 2.0


class _Held(NamedTuple):
    answer: Response
    reservation: ByteReservation
    expiry: asyncio.TimerHandle


class DeferredResponses:
    """Each counts as in flight."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held: dict[str, _Held] = {}

    def hold(self, answer: Response, size: int, reservation: ByteReservation) -> str:
        """Takes over from its call's claim. Returns the id to collect it by."""
        reservation.release()
        own, held_as = ByteReservation(self._engine.in_flight, reservation.caller, 0), secrets.token_hex(16)
        own.grow(size, has_run=True)
        loop = asyncio.get_running_loop()
        self._held[held_as] = _Held(answer, own, loop.call_later(STALL_SECONDS, self._drop, held_as))
        self._engine.delay_drain(_DRAIN_SECONDS)
        return held_as

    def collect(self, held_as: str, reservation: ByteReservation) -> Response:
        held = self._held.get(held_as)
        if held is None or held.reservation.caller.tenant is not reservation.caller.tenant:
            raise Cause.NOT_FOUND.error(f"no result is held as {quoted(held_as)}; each waits for {STALL_SECONDS:g} s")
        self._drop(held_as)
        reservation.grow(held.reservation.size, has_run=True)
        return held.answer

    def _drop(self, held_as: str) -> None:
        _, reservation, expiry = self._held.pop(held_as)
        expiry.cancel()
        reservation.release()
