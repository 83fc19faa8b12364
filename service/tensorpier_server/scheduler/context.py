"""What the scheduler shares with its pools and devices."""

from collections.abc import Callable
from typing import Protocol

from tensorpier_server.scheduler import faults
from tensorpier_server.scheduler.requests import Limits, Meter, Request


class SchedulerContext(Protocol):
    """Scheduler-wide state shared by the per-device schedulers."""

    limits: Limits
    quarantine: faults.Quarantine
    meter: Meter
    recorded_jobs: int  # how many of the unanswered have a `JobRecord`
    clock: Callable[[], float]
    is_frozen: Callable[[int], bool]  # of a process

    def count_offence(self, culprit: Request, proven: bool) -> None: ...

    def spoiled_a_batch(self, culprit: Request) -> None: ...
