"""Where one request's time went, for the access log and for its trace. It is plain data until the request ends."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from msgspec import Struct

from tensorpier.protocol.errors import OdlaError

Attributes: TypeAlias = dict[str, str | int | float | list[str]]

MOST_SPANS = 256  # of one request; a computation may have thousands of steps
_numbers = itertools.count(1)


class Span(Struct, eq=False):
    """An interval on the scheduler's clock. One without a `parent` is a child of the request's own span."""

    name: str
    start: float
    end: float
    parent: "Span | None"
    attributes: Attributes
    failure: str = ""  # an ODLA status


# A task can outlive the request that started it, so the step comes with its timeline.
_step: ContextVar[tuple["Timeline", Span] | None] = ContextVar("step", default=None)


class Timeline:
    """A request's model version, its jobs' total times and, if it `is_traced`, its spans, parents first."""

    def __init__(self, is_traced: bool) -> None:
        self.number = next(_numbers)
        self.is_traced = is_traced
        self.version = ""
        self.jobs = 0
        self.queue_seconds = self.device_seconds = 0.0
        self.spans: list[Span] = []
        self.dropped_spans = 0
        self.unfinished: set[Callable[[float], None]] = set()  # each ends the record of a job, at a given time

    def add(self, span: Span) -> Span:
        if len(self.spans) >= MOST_SPANS:
            self.dropped_spans += 1
        elif self.is_traced:
            self.spans.append(span)
        return span

    def current_step(self) -> Span | None:
        timeline, span = _step.get() or (None, None)
        return span if timeline is self else None

    @contextmanager
    def step(self, name: str, attributes: Attributes) -> Iterator[None]:
        """A span for the block, which is the parent of those that begin in it."""
        span = self.add(Span(name, time.perf_counter(), math.inf, self.current_step(), attributes))
        outer = _step.get()
        _step.set((self, span))
        try:
            yield
        except OdlaError as error:
            span.failure = error.status.wire_name
            raise
        finally:
            span.end = time.perf_counter()
            _step.set(outer)

    def close(self, now: float) -> None:
        """A request whose caller hangs up ends before its jobs do."""
        for end in list(self.unfinished):
            end(now)
