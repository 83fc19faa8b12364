"""The records of a Python model's batches, and of the requests that one of its instances has been sent."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from tensorpier.protocol.tensors import Array
from tensorpier_server.scheduler.device_scheduler import DeviceScheduler
from tensorpier_server.scheduler.device_turns import Turn
from tensorpier_server.scheduler.requests import Batch, Entry
from tensorpier_server.spec.jobs import Timing


class Run(Batch):
    """One call of `execute`. On a device, it holds a turn except while it waits for a model or a reader."""

    device: DeviceScheduler | None = None
    turn: Turn | None = None
    ended_turns_seconds: float = 0.0
    in_use: list[Array] = field(
        default_factory=list
    )  # the instance reads these in place, even if their requests are cancelled
    timing: Timing | None = None  # once it has returned
    own_seconds: float = 0.0  # toward max_run_seconds, since its latest response
    unwanted_seconds: float = 0.0  # since its last caller left
    must_split: bool = False  # a call was refused that may have been its own or another tenant's
    waits: int = 0
    resumptions: list[Callable[[], None]] = field(default_factory=list)  # what its next turn is awaited for

    @property
    def was_sent(self) -> bool:
        """Until then it is only its first member, waiting for the device."""
        return self.size > 0

    @property
    def device_seconds(self) -> float:
        return self.ended_turns_seconds + (self.turn.seconds if self.turn else 0.0)

    def take_turn(self, then: Callable[[], None]) -> None:
        if self.device is None:
            then()
        else:
            self.resumptions.append(then)
            self.turn = Turn(self.device.turns, self.entries[0].item, self._resume_all)

    def end_turn(self) -> None:
        if (turn := self.turn) is not None:
            self.turn = None
            self.ended_turns_seconds += turn.end()
            self._resume_all()

    def suspend(self) -> None:
        """`resume` must follow."""
        self.waits += 1
        self.end_turn()

    def resume(self, then: Callable[[], None]) -> None:
        """Of several waits at once, only the last to end needs the turn back."""
        self.waits -= 1
        if self.waits or self.timing is not None:
            then()
        else:
            self.take_turn(then)

    def _resume_all(self) -> None:
        while self.resumptions:
            self.resumptions.pop()()


class OpenRequest(Struct, eq=False):
    """A request that an instance has been sent, until its last response. That may come after its run has returned."""

    id: int
    entry: Entry
    run: Run
    share: float  # of its run's time
    is_cancelled: bool = False
    quiet_seconds: float = 0.0  # since its run returned, or since its latest response
    reader: asyncio.Future[Any] | None = None  # ends when that has caught up
    is_stalled: bool = False  # its sender waits for the reader
    on_own_thread: bool = False  # its sender is, and serves nobody else
    stalled_others_seconds: float = 0.0
    holds_up: "OpenRequest | None" = None  # one that fell quiet while this was stalled, as if it waited for a lock

    @property
    def must_rerun(self) -> bool:
        """Its responses are dropped, as they may come of a call that was refused."""
        return self.run.must_split and not self.entry.item.runs_once
