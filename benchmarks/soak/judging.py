"""Holds each request to its answer, or to an error that the manual allows it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from tensorpier import OdlaError

_PATIENCE_SECONDS = 120
RIGHT, ALLOWED, DROPPED = "Right", "Allowed errors", "Dropped by the caller"
WRONG, FORBIDDEN, UNANSWERED = "Wrong", "Other errors", "Unanswered"
VERDICTS = (RIGHT, ALLOWED, DROPPED, WRONG, FORBIDDEN, UNANSWERED)


class NoAnswerError(Exception):
    """The request has been judged, and left nothing to go on with."""


def same(answer, expected):
    """In names, types, shapes and values."""
    if isinstance(expected, Mapping):
        return answer.keys() == expected.keys() and all(same(answer[name], expected[name]) for name in expected)
    if isinstance(expected, list):
        return len(answer) == len(expected) and all(map(same, answer, expected))
    return answer.dtype == expected.dtype and np.array_equal(answer, expected)


def caused_by(*causes):
    return lambda error: error.cause in causes


class Judge:
    def __init__(self, patience=_PATIENCE_SECONDS):
        self.counts = defaultdict(Counter)  # by kind of request, and verdict
        self.failures = []
        self._patience = patience

    def note(self, kind, verdict, detail=""):
        self.counts[kind][verdict] += 1
        if verdict in (WRONG, FORBIDDEN, UNANSWERED):
            self.failures.append(f"{kind}: {verdict.lower()}: {detail}")

    async def step(self, kind, call, allowed=None):
        """For a call such as a put, whose result a later request checks."""
        try:
            async with asyncio.timeout(self._patience):
                return await call
        except TimeoutError:
            self.note(kind, UNANSWERED, f"after {self._patience} s")
        except OdlaError as error:
            self.note(kind, ALLOWED if allowed and allowed(error) else FORBIDDEN, f"{error.cause.name}: {error}")
        except asyncio.CancelledError:
            self.note(kind, DROPPED)
            raise
        raise NoAnswerError

    async def answers(self, kind, call, expected, allowed=None):
        answer = await self.step(kind, call, allowed)
        if same(answer, expected):
            self.note(kind, RIGHT)
        else:
            self.note(kind, WRONG, f"{answer!r:.200} in place of {expected!r:.200}")

    async def refuses(self, kind, call, rightly, allowed=None):
        """The right outcome is an error for which `rightly` holds."""

        async def attempt():
            try:
                return WRONG, f"{await call!r:.200} in place of an error"
            except OdlaError as error:
                if not rightly(error):
                    raise
                return RIGHT, ""

        self.note(kind, *await self.step(kind, attempt(), allowed))

    def unproven(self, kinds):
        """A kind of request that never went right has not been tested."""
        return [f"{kind}: nothing of this kind went right" for kind in kinds if not self.counts[kind][RIGHT]]
