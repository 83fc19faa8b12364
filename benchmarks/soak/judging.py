"""Holds each request to its right response, or to an error that the manual allows it."""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from tensorpier import OdlaError
from tensorpier._calls import UnreachableError

_PATIENCE_SECONDS = 120
RIGHT, ALLOWED, DROPPED, CUT_OFF = "Right", "Allowed errors", "Dropped by the caller", "Cut off by a kill"
WRONG, FORBIDDEN, UNANSWERED = "Wrong", "Other errors", "Unanswered"
VERDICTS = (RIGHT, ALLOWED, DROPPED, CUT_OFF, WRONG, FORBIDDEN, UNANSWERED)


class NoAnswerError(Exception):
    """The request has been judged, and left nothing to go on with."""


@dataclass
class Act:
    """One tenant's run of related calls. Their failures may be read long after they happened, as in a map."""

    began: float
    cut_off: bool = False


_ACT = ContextVar("act")


def begin_act():
    """For the calls that this task, and those that it starts, make from now on."""
    _ACT.set(act := Act(time.perf_counter()))
    return act


def same(answer, expected):
    """In names, types, shapes and values."""
    if isinstance(expected, Mapping):
        return answer.keys() == expected.keys() and all(same(answer[name], expected[name]) for name in expected)
    if isinstance(expected, list):
        return len(answer) == len(expected) and all(map(same, answer, expected))
    if isinstance(expected, str):
        return answer == expected
    return answer.dtype == expected.dtype and np.array_equal(answer, expected)


def caused_by(*causes):
    return lambda error: error.cause in causes


class Judge:
    """Gives each request a verdict, and counts them."""

    def __init__(self, patience=_PATIENCE_SECONDS):
        self.counts = defaultdict(Counter)  # by kind of request, and verdict
        self.failures = []
        self._patience = patience
        self._dropping_until = -math.inf

    @contextlib.contextmanager
    def dropping_connections(self):
        """An act that overlaps this block may find the server unreachable. No other may."""
        self._dropping_until = math.inf
        try:
            yield
        finally:
            self._dropping_until = time.perf_counter()

    def failed(self, kind, error, allowed=None):
        act = _ACT.get(None)
        # A stream or a sequence cannot be retried, so the SDK reports its lost connection as another error.
        unreachable = isinstance(error, UnreachableError) or isinstance(error.__cause__, UnreachableError)
        if unreachable and act is not None and act.began <= self._dropping_until:
            act.cut_off = True
            self.note(kind, CUT_OFF)
        else:
            self.note(kind, ALLOWED if allowed and allowed(error) else FORBIDDEN, f"{error.cause.name}: {error}")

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
            self.failed(kind, error, allowed)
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
