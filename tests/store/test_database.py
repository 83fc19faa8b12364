"""The database where SQLite's defaults would not do."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tensorpier_server.store.database import Database

WITHOUT_FILES = """
import asyncio, resource
from tensorpier_server.store.database import Database
from tensorpier_server.store.usage_history import EXACT, Usage, UsageRow

resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
database = Database(None)
asyncio.run(database.add_usage([UsageRow("ada", "m" * 200, "model", EXACT, at, at, Usage(1)) for at in range(20_000)]))
(used,) = asyncio.run(database.usage_in_period("ada", None, None))["ada"].models.values()
print(used.requests)
"""


@pytest.fixture
def old(tmp_path):
    return Path(shutil.copy(Path(__file__).with_name("format-1") / "state.sqlite", tmp_path))


def test_large_sums_need_no_temporary_folder():
    ended = subprocess.run([sys.executable, "-B", "-c", WITHOUT_FILES], capture_output=True, text=True, timeout=120)
    assert ended.stdout == "20000\n", ended.stderr


def test_a_damaged_database_is_not_upgraded(old):
    with contextlib.closing(sqlite3.connect(old)) as opened:
        ((end,),) = opened.execute(
            "SELECT rootpage * page_size FROM sqlite_master, pragma_page_size WHERE name = 'uploads'"
        )
        ((size,),) = opened.execute("PRAGMA page_size")
    damaged = bytearray(old.read_bytes())
    damaged[end - size : end] = bytes(size)
    old.write_bytes(damaged)
    with pytest.raises(sqlite3.DatabaseError):
        Database(old)
    assert old.read_bytes() == damaged


def test_an_upgrade_that_fails_leaves_the_format_that_the_old_release_reads(old):
    with contextlib.closing(sqlite3.connect(old)) as opened:
        opened.execute("CREATE TABLE usage_history (in_the_way)")
        with pytest.raises(sqlite3.Error, match="usage_history"):
            Database(old)
        assert opened.execute("PRAGMA user_version").fetchone() == (1,)
