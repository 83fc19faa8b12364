"""Answers that were too large for the reply to their call, and wait for their caller to collect them."""

import asyncio
import secrets
from typing import NamedTuple

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.acceptance import Acceptance
from tensorpier_server.memory.in_flight import BytesInFlight, Claim
from tensorpier_server.running import Answer

# How long a drain stays open for a caller to come back.
_DRAIN_SECONDS = 2.0


class _Held(NamedTuple):
    answer: Answer
    claim: Claim
    expiry: asyncio.TimerHandle


class HeldAnswers:
    """Each counts as in flight."""

    def __init__(self, in_flight: BytesInFlight, acceptance: Acceptance) -> None:
        self._in_flight = in_flight
        self._acceptance = acceptance
        self._held: dict[str, _Held] = {}

    def hold(self, answer: Answer, size: int, claim: Claim) -> str:
        """Takes over from its call's claim. Returns the id to collect it by."""
        claim.release()
        own, held_as = Claim(self._in_flight, claim.caller, size), secrets.token_hex(16)
        loop = asyncio.get_running_loop()
        self._held[held_as] = _Held(answer, own, loop.call_later(STALL_SECONDS, self._drop, held_as))
        self._acceptance.linger(_DRAIN_SECONDS)
        return held_as

    def collect(self, held_as: str, claim: Claim) -> Answer:
        held = self._held.get(held_as)
        if held is None or held.claim.caller.tenant is not claim.caller.tenant:
            raise Cause.NOT_FOUND.error(f"no result is held as {quoted(held_as)}; each waits for {STALL_SECONDS:g} s")
        self._drop(held_as)
        claim.grow(held.claim.size)
        return held.answer

    def _drop(self, held_as: str) -> None:
        _, claim, expiry = self._held.pop(held_as)
        expiry.cancel()
        claim.release()
