"""Usage over time in the database: rows that are merged as they age, and their sums for a period.

Times are in microseconds of Unix time. Many rows go in or out as one JSON text, because sqlite3 gives up the GIL for
each row, and then waits for a busy event loop to return it.
"""

import sqlite3
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec

EXACT, SECOND = 1, 1_000_000
MINUTE = 60 * SECOND
# Every time zone's midnight is on a quarter of an hour.
QUARTER, HOUR, DAY = 15 * MINUTE, 60 * MINUTE, 24 * 60 * MINUTE
# A row of the first resolution is merged into one of the second, at the age of the third.
_MERGES = (
    (EXACT, MINUTE, HOUR),
    (SECOND, MINUTE, HOUR),
    (MINUTE, QUARTER, DAY),
    (QUARTER, HOUR, 62 * DAY),
    (HOUR, DAY, 400 * DAY),
)
_RESOLUTIONS = f"json_each('{[EXACT, SECOND, MINUTE, QUARTER, HOUR, DAY]}')"


class Usage(msgspec.Struct, array_like=True, gc=False):
    """Amounts used, under the names of `Tenant`'s fields and of the tables' columns."""

    requests: int = 0
    failures: int = 0
    device_seconds: float = 0.0
    queue_seconds: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0

    def __iadd__(self, other: "Usage") -> Self:
        self.requests += other.requests
        self.failures += other.failures
        self.device_seconds += other.device_seconds
        self.queue_seconds += other.queue_seconds
        self.prompt_tokens += other.prompt_tokens
        self.generated_tokens += other.generated_tokens
        return self


class UsageRow(msgspec.Struct, array_like=True, gc=False):
    """What a tenant used of one model from `first` to `last`, which lie within one step of the `resolution`."""

    tenant: str
    model: str
    kind: str
    resolution: int
    first: int
    last: int
    used: Usage


class Account(NamedTuple):
    """A tenant's usage by model and kind, and the period that it is for. None leaves an end open."""

    models: dict[tuple[str, str], Usage]
    since: int | None = None
    until: int | None = None


_AMOUNTS = Usage.__struct_fields__
_SUMS = ", ".join(f"sum({name})" for name in _AMOUNTS)
_ADD = ", ".join(f"{name} = {name} + excluded.{name}" for name in _AMOUNTS)
_FIELDS = [f"json_extract(value, '$[{at}]') AS {name}" for at, name in enumerate(UsageRow.__struct_fields__[:-1])]
_FIELDS += [f"json_extract(value, '$[6][{at}]') AS {name}" for at, name in enumerate(_AMOUNTS)]
_GIVEN = f"(SELECT {', '.join(_FIELDS)} FROM json_each(:rows))"
_TENANTS = "(SELECT DISTINCT tenant FROM usage WHERE :tenant IS NULL OR tenant = :tenant)"
_AGED = "tenant IN (SELECT tenant FROM usage) AND resolution = :old AND start < :before"


def _merge_into_history(source: str, resolution: str) -> str:
    return f"""
        INSERT INTO usage_history
        SELECT tenant, {resolution}, first - first % {resolution}, model, kind, min(first), max(last), {_SUMS}
        FROM {source} GROUP BY 1, 2, 3, 4, 5
        ON CONFLICT (tenant, resolution, start, model, kind)
        DO UPDATE SET first = min(first, excluded.first), last = max(last, excluded.last), {_ADD}
    """


def _divisible_at(bound: str) -> str:
    """The bound itself, unless one of the tenant's rows has usage on both sides of it. Then it is that row's start."""
    return f"""coalesce((
        SELECT min(h.start) FROM {_RESOLUTIONS} r CROSS JOIN usage_history h
        ON h.tenant = t.tenant AND h.resolution = r.value AND h.start = {bound} - {bound} % r.value
        WHERE h.first < {bound} AND h.last >= {bound}
    ), {bound})"""


def add(connection: sqlite3.Connection, rows: Sequence[UsageRow]) -> None:
    given = {"rows": msgspec.json.encode(rows).decode()}
    connection.execute(_merge_into_history(_GIVEN, "resolution"), given)
    connection.execute(
        f"""INSERT INTO usage SELECT tenant, model, kind, {_SUMS} FROM {_GIVEN} GROUP BY 1, 2, 3
        ON CONFLICT (tenant, model, kind) DO UPDATE SET {_ADD}""",
        given,
    )


def merge_aged(connection: sqlite3.Connection, now: int) -> None:
    for old, new, age in _MERGES:
        given = {"old": old, "new": new, "before": (now - age) // new * new}
        connection.execute(_merge_into_history(f"usage_history WHERE {_AGED}", ":new"), given)
        connection.execute(f"DELETE FROM usage_history WHERE {_AGED}", given)


def totals(connection: sqlite3.Connection) -> dict[str, Account]:
    accounts: dict[str, Account] = {}
    for tenant, model, kind, *amounts in connection.execute("SELECT * FROM usage"):
        accounts.setdefault(tenant, Account({})).models[model, kind] = Usage(*amounts)
    return accounts


def in_period(
    connection: sqlite3.Connection, tenant: str | None, since: int | None, until: int | None
) -> dict[str, Account]:
    """One tenant's account, or that of each that has ever had usage, from `since` up to but without `until`."""
    (bounds,) = connection.execute(
        f"""SELECT json_group_array(json_array(tenant, {_divisible_at(":since")}, {_divisible_at(":until")}))
        FROM {_TENANTS} t""",
        {"tenant": tenant, "since": since, "until": until},
    ).fetchone()
    (sums,) = connection.execute(
        f"""
        WITH bounds AS (
            SELECT json_extract(value, '$[0]') AS name, coalesce(json_extract(value, '$[1]'), 0) AS since,
            coalesce(json_extract(value, '$[2]'), 1 << 62) AS until FROM json_each(:bounds)
        )
        SELECT json_group_array(json(entry)) FROM (
            SELECT json_array(tenant, model, kind, json_array({_SUMS})) AS entry
            FROM bounds CROSS JOIN {_RESOLUTIONS} r CROSS JOIN usage_history
            ON tenant = name AND resolution = r.value AND start > since - r.value AND start < until
            WHERE first >= since AND first < until GROUP BY tenant, model, kind
        )
        """,
        {"bounds": bounds},
    ).fetchone()
    accounts = {name: Account({}, *period) for name, *period in msgspec.json.decode(bounds)}
    for name, model, kind, used in msgspec.json.decode(sums, type=list[tuple[str, str, str, Usage]]):
        accounts[name].models[model, kind] = used
    return accounts
