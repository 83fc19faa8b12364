"""Notes usage with its time as it happens, for the state store."""

import time
from typing import Self

from tensorpier_server.store.usage_history import EXACT, SECOND, Usage, UsageRow
from tensorpier_server.telemetry.series import Series
from tensorpier_server.tenants.request_context import RequestContext

# An amount gets a row with its exact time while this budget lasts, and otherwise shares that of its second.
# A request has about three amounts.
_EXACT_ROWS_A_SECOND = 100
_EXACT_ROWS_IN_A_BURST = 15_000


class UsageBuffer:
    """The rows of usage that have not been taken for saving yet."""

    def __init__(self) -> None:
        self._rows: list[UsageRow] = []
        self._second = 0
        self._of_this_second: dict[Series, UsageRow] = {}
        self._exact_left = 0

    def now(self, series: Series) -> Usage:
        """Where to add, at once, what the series' tenant has just used of its target."""
        now = time.time_ns() // 1000
        if (second := now // SECOND) != self._second:
            earned = max(second - self._second, 0) * _EXACT_ROWS_A_SECOND
            self._second, self._exact_left = second, min(self._exact_left + earned, _EXACT_ROWS_IN_A_BURST)
            self._of_this_second.clear()
        if (row := self._of_this_second.get(series)) is not None:
            row.last = now
            return row.used
        self._rows.append(row := UsageRow(series.tenant, series.name, series.kind, EXACT, now, now, Usage()))
        if self._exact_left:
            self._exact_left -= 1
        else:
            row.resolution, self._of_this_second[series] = SECOND, row
        return row.used

    def take(self) -> list[UsageRow]:
        rows, self._rows = self._rows, []
        self._of_this_second.clear()
        return rows


class CountedRequest:
    """Its `with` block counts a request that runs work, and its failure if it ends in one."""

    __slots__ = ("_buffer", "_context", "series")

    def __init__(self, buffer: UsageBuffer, series: Series, context: RequestContext) -> None:
        self._buffer, self.series, self._context = buffer, series, context

    def __enter__(self) -> Self:
        self._context.caller.tenant.requests += 1
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        tenant, used = self._context.caller.tenant, self._buffer.now(self.series)
        if failure is None:
            tenant.requests += self._context.stacked - 1
            used.requests += self._context.stacked
        else:
            tenant.failures += 1
            used.requests += 1
            used.failures += 1
