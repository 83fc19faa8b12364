"""Weighted start-time fair queuing among flows: the tenants, or the clients of one tenant.

Each flow has a virtual time: the device time that it has been charged, over its weight. The waiting flow with the
lowest goes next. One that returns from idling is brought up to the present, so idling earns no credit.
"""

import itertools
import math
import operator
from bisect import bisect_left, insort
from typing import Generic, TypeAlias, TypeVar

Holder = TypeVar("Holder")
# A flow's virtual time, and a serial number that breaks ties.
Turn: TypeAlias = tuple[float, int, "Flow[Holder]"]

# Rivalry outlasts the gaps between a light caller's requests.
_RIVALRY_SECONDS = 2.0
# A caller that sends again as soon as it is answered is not idling, though its queue is empty meanwhile. It is prompt
# if, on average, it is back within this part of its run's length.
_PROMPT_GAP = 0.25
# The device may idle for longer for one that outweighs its rival, by the square of their ratio, up to this.
_LONGEST_PROMPT_GAP = 1.0
_LONGEST_COUNTED_RUN_SECONDS = 0.1
# A round trip does not shrink with the run, so for such a flow a shorter run counts as this long.
_SHORTEST_COUNTED_RUN_SECONDS = 0.002
_LONGEST_GAP = 2.0
# It is waited for this many times its usual gap, or this long if that is more, but never past the longest gap.
_USUAL_GAPS_WAITED = 3
_LEAST_WAIT_SECONDS = 0.03
_GAP_SMOOTHING = 1 / 8
# What a prompt caller may stay owed across a gap, and how long that gap may be.
_OWED_SECONDS = 0.3
_OWED_GAP_SECONDS = 0.1
# Less than this is made up in the ordinary way, without the device waiting.
_WELL_BEHIND_SECONDS = 0.03
# The time constant of `Usage`.
_USAGE_SECONDS = 1.0

_serials = itertools.count()
_virtual_time = operator.attrgetter("virtual_time")


class Usage:
    """Device time for each second of the clock, as a moving average."""

    __slots__ = ("_at", "_rate")

    def __init__(self) -> None:
        self._at, self._rate = -math.inf, 0.0

    def add(self, seconds: float, clock: float) -> None:
        self._at, self._rate = clock, self.rate(clock) + seconds / _USAGE_SECONDS

    def rate(self, clock: float) -> float:
        return self._rate * math.exp((self._at - clock) / _USAGE_SECONDS)


class FlowGroup(Generic[Holder]):
    """Flows that compete with one another, and their common virtual time."""

    def __init__(self) -> None:
        self.now = 0.0  # virtual
        self.highest = 0.0
        self.active: dict[Flow[Holder], float] = {}  # those that wait or run, with their weights when they began
        self.active_weight = 0.0
        self.last_sender: Flow[Holder] | None = None
        self.last_sent_at = self.rivalry_ends = -math.inf
        self.moved: dict[Flow[Holder], None] = {}  # those whose place in the order is out of date
        self._turns: list[Turn[Holder]] = []

    def turns(self) -> "list[Turn[Holder]]":
        """The waiting flows, next first. They are put in order only now, as a batch charges a flow many times."""
        turns = self._turns
        if self.moved:
            for flow in self.moved:
                if flow.turn is not None:
                    del turns[bisect_left(turns, flow.turn)]
                    flow.turn = None
                if flow.waiting:
                    flow.turn = (flow.virtual_time, next(_serials), flow)
                    insort(turns, flow.turn)
            self.moved.clear()
        return turns

    def contended(self, clock: float) -> bool:
        return len(self.active) > 1 or clock < self.rivalry_ends

    def now_at(self, device_index: int | None) -> float:
        """A device that is much in demand runs behind the others."""
        if device_index is None:
            return self.now
        times = (time for time, _, flow in self.turns() if flow.device_index == device_index)
        return min(next(times, self.now), self.now)

    def limit_credit(self, served_at: int) -> None:
        """Those that wait for a busy device earn no lasting credit while others use a device that they cannot.

        They all move up alike, so that their weights still hold among them.
        """
        if not (turns := self.turns()) or (last := turns[0][2]).device_index in (None, served_at):
            return
        if (excess := self.now - last.virtual_time - _OWED_SECONDS / last.weight) > 0:
            for flow in sorted(
                (each for each in self.active if each.device_index == last.device_index), key=_virtual_time
            ):
                flow.update(0, 0, 0, excess * flow.weight)


class Flow(Generic[Holder]):
    """One tenant or client in the fair queue. Its `holder` is a tenant's clients, or a client's entries."""

    __slots__ = (
        "_gap",
        "_gaps_seen",
        "_left_at",
        "_real_run_seconds",
        "_run_seconds",
        "device_index",
        "holder",
        "overloaded_until",
        "parked",
        "parked_bytes",
        "rivals",
        "running",
        "turn",
        "usage",
        "virtual_time",
        "waiting",
        "waiting_bytes",
        "waiting_seconds",
        "weight",
    )

    def __init__(self, rivals: FlowGroup[Holder], holder: Holder) -> None:
        self.rivals = rivals
        self.holder = holder
        self.weight = 1.0
        self.device_index: int | None = None  # of several devices, the one that it last used or asked for
        self.virtual_time = rivals.now
        self.overloaded_until = -math.inf  # its requests have been missing their deadlines
        self.waiting = self.waiting_bytes = self.running = 0
        self.parked = self.parked_bytes = 0  # these count against its bounds, but do not make it active
        self.waiting_seconds = 0.0  # a client's: a low estimate of the device time of its waiting entries
        self.usage = Usage()  # a client's
        self.turn: Turn[Holder] | None = None
        self._left_at = -math.inf
        self._real_run_seconds = 0.0  # of the batch after which it last went idle
        self._run_seconds = 0.0  # the same, within the bounds by which its gaps are judged
        self._gap = _LONGEST_GAP
        self._gaps_seen = 0

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    @property
    def entitlement(self) -> float:
        """The part of its group's device time that it gets if every active flow takes all that it may."""
        return self.rivals.active[self] / self.rivals.active_weight

    def is_prompt(self, relative_weight: float) -> bool:
        """Whether it usually sends again soon enough to be worth waiting for."""
        gap = self._gap
        if relative_weight <= 1 and 0 < self._real_run_seconds < self._run_seconds:
            gap *= self._run_seconds / self._real_run_seconds
        return gap <= min(_PROMPT_GAP * max(relative_weight, 1.0) ** 2, _LONGEST_PROMPT_GAP)

    def expected_until(self, relative_weight: float = math.inf) -> float:
        """The time by which it should send again, if it is between requests and prompt."""
        if not self.idle or not self.is_prompt(relative_weight):
            return -math.inf
        usual = max(_USUAL_GAPS_WAITED * self._gap * self._run_seconds, _LEAST_WAIT_SECONDS)
        return self._left_at + min(usual, _LONGEST_GAP * self._run_seconds)

    def has_rivals(self, clock: float) -> bool:
        """Whether another flow of its group wants the device, or lately did."""
        rivals = self.rivals
        if rivals.last_sender is not self and clock < rivals.last_sent_at + _RIVALRY_SECONDS:
            return True
        return rivals.contended(clock)

    def well_behind(self, rival: "Flow[Holder]") -> bool:
        return self.virtual_time + _WELL_BEHIND_SECONDS / self.weight < rival.virtual_time

    def within(self, virtual_time: float, seconds: float = 0.0) -> bool:
        """Whether it is at most `seconds` of device time ahead of this virtual time."""
        return self.virtual_time <= virtual_time + seconds / self.weight

    def arrive(self, size: int, clock: float, device_index: int | None = None) -> None:
        rivals = self.rivals
        if rivals.last_sender is not self and (rivals.active or clock < rivals.last_sent_at + _RIVALRY_SECONDS):
            rivals.rivalry_ends = clock + _RIVALRY_SECONDS
        rivals.last_sender, rivals.last_sent_at = self, clock
        if not self.waiting:
            if not self.running:
                self._return(clock - self._left_at, device_index)
            rivals.moved.pop(self, None)  # ties go to the flow that came first
            rivals.moved[self] = None
        if device_index is not None:
            self.device_index = device_index
        self.waiting += 1
        self.waiting_bytes += size

    def update(self, waiting: int, size: int, running: int, seconds: float) -> None:
        """Change its counts and charge it. Unless it is idle now, it keeps or takes its place in the order."""
        self.running += running
        self.virtual_time += seconds / self.weight
        had_waiting = self.waiting
        if waiting:
            self.waiting += waiting
            self.waiting_bytes += waiting * size
        if (self.waiting and (seconds or not had_waiting)) or (had_waiting and not self.waiting):
            self.rivals.moved[self] = None

    def leave(self, run_seconds: float, clock: float) -> None:
        """It has just become idle, after a batch of this length or, with 0, by withdrawing a request."""
        self._left_at = clock
        self._real_run_seconds = self._run_seconds = run_seconds
        if 0 < run_seconds < _SHORTEST_COUNTED_RUN_SECONDS:
            self._run_seconds = _SHORTEST_COUNTED_RUN_SECONDS
        elif run_seconds > _LONGEST_COUNTED_RUN_SECONDS:
            self._run_seconds = _LONGEST_COUNTED_RUN_SECONDS
        rivals = self.rivals
        weight = rivals.active.pop(self)
        rivals.active_weight = rivals.active_weight - weight if rivals.active else 0.0
        if self.virtual_time > rivals.highest:
            rivals.highest = self.virtual_time
        if not rivals.active and rivals.highest > rivals.now:  # debts end when nobody wants the device
            rivals.now = rivals.highest

    def _return(self, away: float, device_index: int | None) -> None:
        """It has been idle for `away` seconds. Comparisons stand for `min` and `max`, which cost thrice as much."""
        if self._run_seconds:
            self._gaps_seen += 1
            gap, part = away / self._run_seconds, 1 / self._gaps_seen
            self._gap += (part if part > _GAP_SMOOTHING else _GAP_SMOOTHING) * (
                (gap if gap < _LONGEST_GAP else _LONGEST_GAP) - self._gap
            )
        owed = _OWED_SECONDS if self._gap <= _LONGEST_PROMPT_GAP and away < _OWED_GAP_SECONDS else 0.0
        if (earliest := self.rivals.now_at(device_index) - owed / self.weight) > self.virtual_time:
            self.virtual_time = earliest
        self.rivals.active[self] = self.weight
        self.rivals.active_weight += self.weight
