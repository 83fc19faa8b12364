"""The SQLite database of `state_dir`: its format, and the records in it."""

import asyncio
import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from tensorpier.protocol.errors import Cause
from tensorpier_server.store import usage_history
from tensorpier_server.store.usage_history import Account, UsageRow

_Result = TypeVar("_Result")

# Script n takes a database of format n to format n + 1. A released script never changes.
_MIGRATIONS = (
    """
    CREATE TABLE server (id TEXT NOT NULL, created REAL);
    INSERT INTO server VALUES (lower(hex(randomblob(8))), (julianday('now') - julianday('1970-01-01')) * 86400);
    CREATE TABLE models (name TEXT PRIMARY KEY, unloaded INTEGER NOT NULL, config TEXT);
    CREATE TABLE uploads (tenant TEXT NOT NULL, name TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (tenant, name));
    CREATE TABLE usage (
        tenant TEXT PRIMARY KEY,
        requests INTEGER NOT NULL, failures INTEGER NOT NULL, device_seconds REAL NOT NULL, queue_seconds REAL NOT NULL
    );
    """,
    """
    ALTER TABLE usage ADD COLUMN prompt_tokens INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE usage ADD COLUMN generated_tokens INTEGER NOT NULL DEFAULT 0;
    """,
    """
    ALTER TABLE models ADD COLUMN pinned TEXT;
    ALTER TABLE usage RENAME TO usage_by_tenant;
    CREATE TABLE usage (
        tenant TEXT, model TEXT, kind TEXT, requests INTEGER, failures INTEGER, device_seconds REAL, queue_seconds REAL,
        prompt_tokens INTEGER, generated_tokens INTEGER, PRIMARY KEY (tenant, model, kind)
    ) WITHOUT ROWID;
    INSERT INTO usage SELECT tenant, '(unknown)', 'other', requests, failures, device_seconds, queue_seconds,
        prompt_tokens, generated_tokens FROM usage_by_tenant;
    DROP TABLE usage_by_tenant;
    CREATE TABLE usage_history (
        tenant TEXT, resolution INTEGER, start INTEGER, model TEXT, kind TEXT, first INTEGER, last INTEGER,
        requests INTEGER, failures INTEGER, device_seconds REAL, queue_seconds REAL,
        prompt_tokens INTEGER, generated_tokens INTEGER, PRIMARY KEY (tenant, resolution, start, model, kind)
    ) WITHOUT ROWID;
    """,
)
FORMAT = len(_MIGRATIONS)
# The journal keeps this much disk, so that an upload can still be removed once the disk is full.
_JOURNAL_BYTES = 256 * 1024


class ModelChoice(NamedTuple):
    """What an admin has last asked of one of the operator's models, where the settings alone would do otherwise."""

    unloaded: bool = False
    config: str | None = None  # the JSON that came with the load, such as a version policy that rolls it back
    pinned: str | None = None  # the one version that serves, whatever the version policy says


class UploadRecord(msgspec.Struct, frozen=True):
    """All that is needed to serve an upload again."""

    folder: str  # relative to `state_dir` if it is in there, so that the whole can be moved
    files: list[tuple[str, int]]  # with their sizes
    size: int  # what it counts for against its tenant's quota
    config: str | None  # the JSON that came in place of a config.pbtxt
    override: str | None  # the JSON of a later load
    tried_with: str  # the software and devices of its trial
    sizes: dict[int, int]  # the memory that each version took in that trial


class Database:
    """Plain methods are for the start, and block. Coroutines run in their order, and are durable once they return."""

    def __init__(self, path: Path | None) -> None:
        """Without a `path` it is in memory. Raises sqlite3.Error if the file is damaged or of a later format."""
        self._connection = sqlite3.connect(path or ":memory:", check_same_thread=False)
        self._writer = ThreadPoolExecutor(1, "state")
        try:
            self._prepare()
        except BaseException:
            self._connection.close()
            raise
        if path is not None:
            with contextlib.suppress(OSError), Path(f"{path}-journal").open("ab") as journal:
                os.posix_fallocate(journal.fileno(), 0, _JOURNAL_BYTES)

    def close(self) -> None:
        self._writer.shutdown()
        self._connection.close()

    def server_id(self) -> str:
        return str(self._connection.execute("SELECT id FROM server").fetchone()[0])

    def created(self) -> float:
        """When this state was first written, in Unix time."""
        return float(self._connection.execute("SELECT created FROM server").fetchone()[0])

    def model_choices(self) -> dict[str, ModelChoice]:
        rows = self._connection.execute("SELECT name, unloaded, config, pinned FROM models")
        return {name: ModelChoice(bool(unloaded), *rest) for name, unloaded, *rest in rows}

    def uploads(self) -> dict[tuple[str, str], UploadRecord]:
        """By tenant and name."""
        rows = self._connection.execute("SELECT tenant, name, record FROM uploads")
        return {(tenant, name): msgspec.json.decode(record, type=UploadRecord) for tenant, name, record in rows}

    def usage_totals(self) -> dict[str, Account]:
        return usage_history.totals(self._connection)

    async def usage_in_period(self, tenant: str | None, since: int | None, until: int | None) -> dict[str, Account]:
        return await self._transact(usage_history.in_period, tenant, since, until)

    async def save_model_choice(self, name: str, choice: ModelChoice) -> None:
        await self._write("REPLACE INTO models VALUES (?, ?, ?, ?)", [(name, *choice)])

    async def forget_model_choice(self, name: str) -> None:
        await self._write("DELETE FROM models WHERE name = ?", [(name,)])

    async def save_upload(self, tenant: str, name: str, record: UploadRecord) -> None:
        await self._write(
            "REPLACE INTO uploads VALUES (?, ?, ?)", [(tenant, name, msgspec.json.encode(record).decode())]
        )

    async def delete_upload(self, tenant: str, name: str) -> None:
        await self._write("DELETE FROM uploads WHERE tenant = ? AND name = ?", [(tenant, name)])

    async def add_usage(self, rows: Sequence[UsageRow]) -> None:
        await self._transact(usage_history.add, rows)

    async def merge_aged_usage(self, now: int) -> None:
        await self._transact(usage_history.merge_aged, now)

    def _prepare(self) -> None:
        # Unlike a write-ahead log, this journal lets the database be read on a full disk.
        self._connection.execute("PRAGMA journal_mode = PERSIST")
        try:
            tempfile.gettempdir()
        except OSError:  # SQLite looks in the same folders for room to sort, even for a database in memory
            self._connection.execute("PRAGMA temp_store = MEMORY")
        (found,) = self._connection.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise sqlite3.DatabaseError(f"a later release wrote it, in format {found}; this one reads up to {FORMAT}")
        if (verdict := self._connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        if scripts := "".join(_MIGRATIONS[found:]):  # all or none, so that the release before can still start
            self._connection.executescript(f"BEGIN; {scripts} PRAGMA user_version = {FORMAT}; COMMIT;")

    async def _write(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        await self._transact(lambda connection: connection.executemany(statement, rows).close())

    async def _transact(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        def run() -> _Result:
            with self._connection:
                return work(self._connection, *arguments)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._writer, run)
        except sqlite3.Error as failure:
            raise Cause.OUT_OF_SERVICE.error(f"the server cannot save its state: {failure} (state_dir)") from None
