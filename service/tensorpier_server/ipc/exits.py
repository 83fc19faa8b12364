"""How a worker ended."""

import logging
import os
import signal
from enum import Enum, auto
from typing import NamedTuple, NoReturn

_FATAL_DEVICE_EXIT_CODE = 70
FATAL_RUN_EXIT_CODE = 71  # a run met it, so the loads that were under way are not to blame
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


class ExitReason(Enum):
    """Why a worker's process ended."""

    CRASHED = auto()  # by its own fault, a fatal device error included
    KILLED = auto()  # by someone else, or by the kernel for want of memory
    HUNG = auto()  # we killed it, because a run would not stop
    OUT_OF_MEMORY = auto()  # we killed it, because a run took too much


class WorkerExit(NamedTuple):
    """The end of a worker's process, as fault attribution needs to know it."""

    reason: ExitReason
    description: str
    during_load: bool


class WorkerDiedError(Exception):
    """The process ended before it answered."""

    def __init__(self, death: WorkerExit) -> None:
        super().__init__(death.description)
        self.death = death


def exit_for(fatal_device_error: Exception, in_run: bool = False) -> NoReturn:
    log.error("fatal device error: %r", str(fatal_device_error))
    os._exit(FATAL_RUN_EXIT_CODE if in_run else _FATAL_DEVICE_EXIT_CODE)


def interpret(exit_code: int) -> tuple[ExitReason, str]:
    if exit_code in (_FATAL_DEVICE_EXIT_CODE, FATAL_RUN_EXIT_CODE):
        return ExitReason.CRASHED, "a fatal device error"
    return ExitReason.KILLED if -exit_code in _FROM_OUTSIDE else ExitReason.CRASHED, describe(exit_code)


def describe(exit_code: int) -> str:
    return f"exit code {exit_code}" if exit_code >= 0 else f"signal {-exit_code}"
