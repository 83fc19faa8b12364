"""Lets a long kernel stop early, without knowing who asks or why."""

from collections.abc import Callable
from contextvars import ContextVar

from tensorpier.protocol.errors import Cause

should_stop: ContextVar[Callable[[], bool]] = ContextVar("should_stop", default=lambda: False)


def checkpoint() -> None:
    """Call this in each loop whose work can outgrow the size of its input."""
    if should_stop.get()():
        raise Cause.TIMEOUT.error("it was interrupted")
