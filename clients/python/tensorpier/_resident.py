"""Handles to tensors that stay on the server."""

import math
import sys
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from tensorpier._calls import Kept
from tensorpier._leases import Leases
from tensorpier._plans import Plan
from tensorpier._results import Outputs
from tensorpier._retries import Timeout
from tensorpier._work import Work
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape

if TYPE_CHECKING:
    from tensorpier._async_client import AsyncClient
    from tensorpier._base_client import BaseClient


class Handle:
    """What a call takes in place of an array: a tensor that the server knows by its `id`."""

    shape: Shape
    dtype: np.dtype[Any]
    _freed = False

    @property
    def id(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        freed = ", freed" if self._freed else ""
        return f"<{type(self).__name__} {ElementType.of(self.dtype).name} {list(self.shape)}{freed}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a resident tensor's values are on the server; its .numpy() fetches them")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a resident tensor cannot be copied or pickled, as it is freed when its one handle goes")

    def _read(self, timeout: Timeout) -> Plan[Array]:
        raise NotImplementedError

    def _anchor(self) -> object:
        """What keeps its present `id` alive."""
        return self

    def _become_constant(self, is_changed: bool) -> None:
        """A computation now has it among its constants, and may write to it."""


class Leased(Handle):
    """One tensor on the server, and its lease, which ends when this is collected."""

    def __init__(self, kept: Kept, client: "BaseClient", leases: Leases) -> None:
        self._id = kept.id
        self.shape = kept.shape
        self.dtype = kept.dtype
        self._client = client
        self._leases = leases

    def __del__(self) -> None:
        self._leases.drop(self._id)

    @property
    def id(self) -> str:
        return self._id

    def _read(self, timeout: Timeout) -> Plan[Array]:
        self._require_open_client()
        # Strings can be of any length.
        size = sys.maxsize if self.dtype.hasobject else math.prod(self.shape) * self.dtype.itemsize
        work = Work("read", self.id, reply_size=size)
        outputs: Outputs[Array] = yield from self._client._carry(work, self._client._attempts(timeout))
        return outputs.in_order()[0]

    def _free(self, timeout: Timeout) -> Plan[None]:
        if not self._freed:
            self._require_open_client()
            yield from self._leases.free(self.id, self._client._attempts(timeout))
            self._freed = True

    def _require_open_client(self) -> None:
        if self._leases.closed.is_set():
            raise Cause.BAD_REQUEST.error("the client that made this resident tensor is closed")


class AsyncResidentTensor(Leased):
    """`ResidentTensor` as an `AsyncClient` makes it: its calls are awaited, and it suits `async with`. No operators."""

    _client: "AsyncClient"

    async def numpy(self, *, timeout: Timeout = ...) -> Array:
        return await self._client._follow(self._read(timeout))

    async def free(self, *, timeout: Timeout = ...) -> None:
        await self._client._follow(self._free(timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.free()
