"""Counts that hold over all front ends, whichever process each is in."""

import hashlib
import mmap
import os
import secrets
from collections.abc import Hashable
from typing import Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np

from tensorpier_server.common.memory_files import create_memory_file
from tensorpier_server.tenants.tenant import Caller, Tenant

TallyName: TypeAlias = Literal[
    "bytes admitted",
    "bytes overdrawn",
    "grpc bytes buffered",
    "http connections",
    "http listeners",
    "local connections",
    "local buffer bytes",
]

_NAMES = get_args(TallyName)
_TOTAL, _KEYLESS, _FIRST_TENANT = range(3)
# A tenant has the row of its number. Clients name themselves, so their rows go by a salted hash, and two may share one.
_FIRST_CLIENT = 16384
_ROWS = 2 * _FIRST_CLIENT
_CELL_BYTES = 8


class TallyFile(NamedTuple):
    """The shared memory that holds every tally, as another process needs it described."""

    descriptor: int
    columns: int
    salt: bytes

    @classmethod
    def create(cls, columns: int) -> Self:
        descriptor = create_memory_file("tensorpier-tallies")
        os.ftruncate(descriptor, len(_NAMES) * _ROWS * columns * _CELL_BYTES)
        return cls(descriptor, columns, secrets.token_bytes(16))


class Tally:
    """A count for each principal or tenant, and their total.

    Each writer adds to a column of its own, and a count is the sum of its row. So there is no lock for a stopped
    process to hold. To keep under a limit, add first and then check. Use it only on the event loop's thread.
    """

    __slots__ = ("_cells", "_column", "_columns", "_keyless", "_salt", "_totals")

    def __init__(self, cells: memoryview, columns: int, column: int, salt: bytes) -> None:
        self._cells, self._columns, self._column, self._salt = cells, columns, column, salt
        self._totals, self._keyless = (cells[row * columns : (row + 1) * columns] for row in (_TOTAL, _KEYLESS))

    @property
    def total(self) -> int:
        return sum(self._totals)

    @property
    def writers(self) -> int:
        return self._columns

    @property
    def keyless(self) -> int:
        """The total of the principals that are clients without a key."""
        return sum(self._keyless)

    def of(self, principal: Hashable) -> int:
        start = self._row_of(principal) * self._columns
        return sum(self._cells[start : start + self._columns])

    def add(self, principal: Hashable, count: int) -> None:
        self._cells[self._row_of(principal) * self._columns + self._column] += count
        self._totals[self._column] += count
        if isinstance(principal, Caller):
            self._keyless[self._column] += count

    def _row_of(self, principal: Hashable) -> int:
        if isinstance(principal, Tenant):
            return _FIRST_TENANT + principal.number % (_FIRST_CLIENT - _FIRST_TENANT)
        name = principal.client if isinstance(principal, Caller) else repr(principal)
        digest = hashlib.blake2s(name.encode(errors="surrogatepass"), digest_size=4, key=self._salt).digest()
        return _FIRST_CLIENT + int.from_bytes(digest) % (_ROWS - _FIRST_CLIENT)


class Tallies:
    """One writer's view of every tally. Without a file, it is the only writer."""

    def __init__(self, file: TallyFile | None = None, column: int = 0) -> None:
        self._file = file = file or TallyFile(-1, 1, secrets.token_bytes(16))
        self._column = column
        self._memory = mmap.mmap(file.descriptor, len(_NAMES) * _ROWS * file.columns * _CELL_BYTES)

    def named(self, name: TallyName) -> Tally:
        start = _NAMES.index(name) * (length := _ROWS * self._file.columns)
        cells = memoryview(self._memory).cast("q")[start : start + length]
        return Tally(cells, self._file.columns, self._column, self._file.salt)

    def clear(self) -> None:
        """Take back all that this view's column holds, once its writer is gone."""
        np.frombuffer(self._memory, np.int64)[self._column :: self._file.columns] = 0
