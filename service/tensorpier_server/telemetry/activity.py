"""The last few minutes of each tenant, or of each caller that has no key."""

import math
import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tensorpier_server.tenants.tenant import NOBODY, Caller

STEP_SECONDS = 2
STEPS = 300
CURRENT_STEPS = 5  # shares and rates cover these, and the step under way
_RECENT_SECONDS = 60
_LATENCIES_KEPT = 512
# Callers choose their own names. Beyond this many, the rest are shown as one.
MAX_CALLERS = 32
OTHER_CALLERS = "(other callers)"
_ended = operator.itemgetter(0)


class Latencies(deque[tuple[float, float]]):
    """When each of the latest requests ended, and how long it took."""

    def __init__(self) -> None:
        super().__init__(maxlen=_LATENCIES_KEPT)

    def recent(self, now: float) -> list[float]:
        since = now - _RECENT_SECONDS
        return [seconds for ended, seconds in self if ended >= since]

    def merge(self, other: "Latencies") -> None:
        """Keep the latest of both, in order of their ends."""
        if other and (len(self) < _LATENCIES_KEPT or other[-1] > self[0]):
            merged = sorted([*self, *other], key=_ended)
            self.clear()
            self.extend(merged)


@dataclass(slots=True)
class Step:
    """One caller's totals over `STEP_SECONDS`."""

    device_seconds: float = 0.0
    requests: int = 0
    failures: int = 0


class Activity:
    """The recent device time, requests and latencies of one tenant, or of one client without a key."""

    __slots__ = ("client", "latencies", "steps", "tenant", "waits")

    def __init__(self, tenant: str, client: str) -> None:
        self.tenant = tenant
        self.client = client
        self.steps: dict[int, Step] = {}  # by time // STEP_SECONDS, without the idle ones
        self.latencies = Latencies()
        self.waits = Latencies()

    def step_at(self, moment: float) -> Step:
        """The step that this time falls in. It is made if need be."""
        number = int(moment / STEP_SECONDS)
        if (step := self.steps.get(number)) is None:
            if len(self.steps) >= 2 * STEPS:
                self.steps = {kept: step for kept, step in self.steps.items() if kept >= number - STEPS}
            step = self.steps[number] = Step()
        return step

    def charge(self, seconds: float, now: float, started: float = math.inf) -> None:
        """Spread device time back over the steps that it took: since `started`, if the run shared its device."""
        left, within = max(seconds, now - started), now % STEP_SECONDS
        share = seconds / left if left else 0.0
        while left > within:
            self.step_at(now).device_seconds += within * share
            left, within, now = min(left - within, STEPS * STEP_SECONDS), STEP_SECONDS, now - STEP_SECONDS
        self.step_at(now).device_seconds += left * share

    def current(self, now: float) -> Step:
        """The totals of the `CURRENT_STEPS`."""
        latest = int(now / STEP_SECONDS)
        steps = [self.steps[at] for at in range(latest - CURRENT_STEPS, latest + 1) if at in self.steps]
        return Step(
            sum(step.device_seconds for step in steps),
            sum(step.requests for step in steps),
            sum(step.failures for step in steps),
        )

    def merge(self, other: "Activity", now: float) -> None:
        self.latencies.merge(other.latencies)
        self.waits.merge(other.waits)
        for number, step in other.steps.items():
            if number >= now // STEP_SECONDS - STEPS:
                total = self.step_at(number * STEP_SECONDS)
                total.device_seconds += step.device_seconds
                total.requests += step.requests
                total.failures += step.failures

    def idle_steps(self, now: float) -> int:
        return int(now / STEP_SECONDS) - max(self.steps, default=-STEPS)


class Activities:
    """Every caller's `Activity`. Clients without a key choose their names, so only `MAX_CALLERS` are kept apart."""

    def __init__(self) -> None:
        self.unidentified = Activity("", "")  # requests that were refused before their caller was known
        self.unidentified_total = 0
        self._by_key: dict[str | tuple[str, str], Activity] = {}
        self._callers = 0
        self._full_until = -math.inf

    def __iter__(self) -> Iterator[Activity]:
        return iter(self._by_key.values())

    def of(self, caller: Caller, now: float) -> Activity:
        tenant = caller.tenant
        key = tenant.name if tenant.keyed else (tenant.name, caller.client)
        if (found := self._by_key.get(key)) is not None:
            return found
        if tenant.keyed:
            return self._by_key.setdefault(key, Activity(tenant.name, ""))
        client = caller.client if self._make_room(now) else OTHER_CALLERS
        if (found := self._by_key.get((tenant.name, client))) is None:
            found = self._by_key[tenant.name, client] = Activity(tenant.name, client)
            self._callers += 1
        return found

    def failed(self, caller: Caller, count: int, now: float) -> None:
        if caller is NOBODY:
            self.unidentified_total += count
        step = (self.unidentified if caller is NOBODY else self.of(caller, now)).step_at(now)
        step.requests += count
        step.failures += count

    def _make_room(self, now: float) -> bool:
        """Whether another client can be listed by name. Idle ones are folded into `OTHER_CALLERS` to make room."""
        if self._callers >= MAX_CALLERS and now >= self._full_until:
            self._full_until = now + STEP_SECONDS
            for key, activity in list(self._by_key.items()):
                named = isinstance(key, tuple) and activity.client != OTHER_CALLERS
                if named and activity.idle_steps(now) > CURRENT_STEPS:
                    del self._by_key[key]
                    others = activity.tenant, OTHER_CALLERS
                    self._callers -= others in self._by_key
                    self._by_key.setdefault(others, Activity(*others)).merge(activity, now)
        return self._callers < MAX_CALLERS
