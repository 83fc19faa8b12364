"""Turns in a device's queue, for a Python model that uses the device from a process of its own."""

import asyncio
from collections.abc import Callable

from tensorpier_server.scheduler.fair_queue import FairQueue
from tensorpier_server.scheduler.policy import LONG_SECONDS
from tensorpier_server.scheduler.requests import Batch, Entry, Request
from tensorpier_server.scheduler.waits import Waits
from tensorpier_server.scheduler.watchdog import WATCH_SECONDS

# A Python model's run cannot be interrupted, and may be endless. After this long, other batches run beside it.
_LONGEST_TURN_SECONDS = 1.0


class DeviceTurns:
    """The turns at one device. Each is queued like a job, and once granted takes the main lane's place like a batch."""

    def __init__(
        self,
        queue: FairQueue[Request],
        device_index: int,
        waits: Waits,
        clock: Callable[[], float],
        dispatch: Callable[[], None],
        on_end: Callable[[Entry, float], None],
    ) -> None:
        """`on_end` gets a granted turn's device time."""
        self.granted: dict[Entry, Batch] = {}  # until they end
        self.current: Batch | None = None  # the one of them that holds the main lane
        self._queue, self._device_index, self._waits = queue, device_index, waits
        self._clock, self._dispatch, self._on_end = clock, dispatch, on_end
        self._loop = asyncio.get_running_loop()

    def ask(self, request: Request) -> Entry:
        """The request succeeds when its turn is granted. `end` must follow, even before that."""
        priority = request.context.priority
        entry = self._queue.push(request.caller, request, 0, priority, None, self._device_index, under_way=True)
        self._waits.arrived(entry, self._clock())
        self._dispatch()
        return entry

    def grant(self, entry: Entry) -> None:
        size, seconds = entry.item.job.size, entry.charged
        self.current = self.granted[entry] = Batch([entry], size, seconds, self._clock(), None, seconds >= LONG_SECONDS)
        self._loop.call_later(WATCH_SECONDS, self._watch, self.current)
        entry.item.succeed({})

    def seconds_of(self, entry: Entry) -> float:
        """Less half of the time that it has shared with the worker's batches."""
        turn = self.granted.get(entry)
        return 0.0 if turn is None else max(0.0, self._clock() - turn.started - turn.shared_seconds)

    def end(self, entry: Entry) -> float:
        seconds = self.seconds_of(entry)
        if (turn := self.granted.pop(entry, None)) is not None:
            self.current = None if self.current is turn else self.current
            self._on_end(entry, seconds)
        elif entry.waiting:
            self._queue.remove(entry)
        self._dispatch()
        return seconds

    def _watch(self, turn: Batch) -> None:
        if turn.entries[0] in self.granted:
            self._queue.raise_charge(turn.entries[0], self.seconds_of(turn.entries[0]))
            turn.long = True
            if turn is self.current and self._clock() - turn.started > _LONGEST_TURN_SECONDS:
                self.current = None
            self._loop.call_later(WATCH_SECONDS, self._watch, turn)
            self._dispatch()


class Turn:
    """A place in the device's queue and then, until `end`, the use of the device."""

    def __init__(self, turns: DeviceTurns, leader: Request, on_granted: Callable[[], None]) -> None:
        """It is the turn of the leader's caller."""
        self._turns = turns
        self._on_granted = on_granted
        self._has_ended = False
        granted, job = asyncio.get_running_loop().create_future(), leader.job
        granted.add_done_callback(self._granted)
        request = Request(
            job, job, leader.caller, leader.principal, granted, leader.context, leader.costs, is_turn=True
        )
        self._entry = turns.ask(request)

    @property
    def seconds(self) -> float:
        """Of the device's time, so far."""
        return self._turns.seconds_of(self._entry)

    def end(self) -> float:
        """Returns the seconds to bill."""
        self._has_ended = True
        return self._turns.end(self._entry)

    def _granted(self, granted: asyncio.Future[object]) -> None:
        if granted.exception() is not None:  # the device's worker is out of service, so there is nobody to wait for
            self._turns.end(self._entry)
        if not self._has_ended:
            self._on_granted()
