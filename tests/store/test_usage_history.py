"""Usage by period in the database, against a plain list of what happened."""

import asyncio
import contextlib
import random
import sqlite3

import pytest

from tensorpier import OdlaError
from tensorpier_server.store import usage_history
from tensorpier_server.store.database import Database
from tensorpier_server.store.usage_history import DAY, EXACT, HOUR, MINUTE, QUARTER, SECOND, Usage, UsageRow
from tensorpier_server.telemetry import usage as keeping
from tensorpier_server.telemetry.series import Kind, Series
from tensorpier_server.telemetry.usage_buffer import UsageBuffer
from tensorpier_server.tenants.registry import TenantRegistry

NOW = 20_000 * DAY + 123_456_789
RESOLUTION_BY_AGE = {HOUR: EXACT, DAY: MINUTE, 62 * DAY: QUARTER, 400 * DAY: HOUR, 900 * DAY: DAY}


@pytest.fixture
def path(tmp_path):
    Database(tmp_path / "state.sqlite").close()
    return tmp_path / "state.sqlite"


@pytest.fixture
def connection(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as opened:
        yield opened


def row(tenant, model, at):
    return UsageRow(tenant, model, "model", EXACT, at, at, Usage(1, 0, 0.25, 0.0, 2**33, 3))


@pytest.mark.parametrize("seed", range(3))
def test_an_account_has_exactly_the_usage_of_the_period_that_it_states(connection, seed):
    chance = random.Random(seed)
    centres = [NOW - chance.randrange(age) for age in RESOLUTION_BY_AGE for _ in range(3)]

    def moment():
        return min(NOW, chance.choice(centres) - chance.randrange(chance.choice([SECOND, MINUTE, HOUR, DAY])))

    rows = [row(chance.choice("ab"), chance.choice(["m", "'\"\\é"]), moment()) for _ in range(1500)]
    usage_history.add(connection, rows[:1000])
    usage_history.merge_aged(connection, NOW - 3 * DAY)
    usage_history.add(connection, rows[1000:])
    usage_history.merge_aged(connection, NOW)
    moved = 0
    for _ in range(60):
        asked = sorted([moment(), chance.choice(rows).first])
        for tenant, (models, since, until) in usage_history.in_period(connection, None, *asked).items():
            expected = {}
            for each in rows:
                if each.tenant == tenant and since <= each.first < until:
                    expected.setdefault((each.model, "model"), Usage()).__iadd__(each.used)
            assert models == expected
            for given, bound in zip((since, until), asked, strict=True):
                resolution = next(
                    size for age, size in RESOLUTION_BY_AGE.items() if NOW - bound < age + 2 * DAY * (size == DAY)
                )
                assert given in (bound, bound - bound % resolution)
                moved += given != bound
    assert moved
    assert usage_history.in_period(connection, "a", None, None) == {"a": usage_history.totals(connection)["a"]}


def test_a_year_of_steady_use_keeps_few_rows(connection):
    rows = [row("a", "m", at) for at in range(NOW - 365 * DAY, NOW, 10 * MINUTE)]
    usage_history.add(connection, rows)
    usage_history.merge_aged(connection, NOW)
    assert connection.execute("SELECT count(*) FROM usage_history").fetchone()[0] < 13_500
    month = NOW // DAY * DAY - 200 * DAY, NOW // DAY * DAY - 170 * DAY
    models, *period = usage_history.in_period(connection, "a", *month)["a"]
    assert (models["m", "model"].requests, tuple(period)) == (30 * 24 * 6, month)


def test_a_flood_shares_rows_by_the_second():
    buffer, series = UsageBuffer(), Series("a", "m", Kind.MODEL)
    for _ in range(100_000):
        buffer.now(series).requests += 1
    rows = buffer.take()
    assert len(rows) < 25_000
    assert sum(each.used.requests for each in rows) == 100_000
    assert all(each.first // each.resolution == each.last // each.resolution for each in rows)


def test_usage_that_cannot_be_saved_is_kept_and_counted_once(path, connection, monkeypatch):
    monkeypatch.setattr(keeping, "_MOST_UNSAVED_ROWS", 3)
    buffer, series = UsageBuffer(), Series("a", "m", Kind.MODEL)

    async def run(keeper):
        connection.execute("CREATE TRIGGER full BEFORE INSERT ON usage BEGIN SELECT raise(ABORT, 'full'); END")
        for _ in range(5):
            buffer.now(series).requests += 1
            with pytest.raises(OdlaError, match="full"):
                await keeper.in_period("a", 0, None)
        connection.execute("DROP TRIGGER full")
        interrupted = asyncio.create_task(keeper.save())
        await asyncio.sleep(0)
        interrupted.cancel()
        return (await keeper.in_period("a", 0, None))["a"], keeper.totals()["a"]

    with contextlib.closing(Database(path)) as database:
        for account in asyncio.run(run(keeping.UsageKeeper(database, TenantRegistry(), buffer))):
            assert account.models == {("m", "model"): Usage(5)}
