"""What the blocking and the asyncio client share: their settings."""

from abc import ABC, abstractmethod
from types import EllipsisType
from typing import TypeAlias

from tensorpier._connect import DEFAULT_TIMEOUT, DEFAULT_URL, Wire, wire_for
from tensorpier._retries import Attempts

# Seconds, None for no limit, or ... for the client's default.
Timeout: TypeAlias = float | EllipsisType | None


class BaseClient(ABC):
    def __init__(
        self,
        url: str = DEFAULT_URL,
        key: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int | None = None,
        name: str | None = None,
    ) -> None:
        wire = wire_for(url, key, name)
        self._dialect = wire.dialect
        self._timeout = timeout
        self._retries = retries
        self._open(wire)

    @abstractmethod
    def _open(self, wire: Wire) -> None: ...

    def _attempts(self, timeout: Timeout) -> Attempts:
        return Attempts(self._timeout if isinstance(timeout, EllipsisType) else timeout, self._retries)
