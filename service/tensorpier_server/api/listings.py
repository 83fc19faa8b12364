"""The control plane's long documents, as a front end keeps and shares them. Each transport has its own encoding."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tensorpier_server.common.shared_calls import SharedCalls
from tensorpier_server.engine.admin import Admin

_Encoded = TypeVar("_Encoded")


class OpListing(Generic[_Encoded]):
    """The list of ops, encoded for one transport. Each use asks the engine only whether the list has changed."""

    def __init__(self, admin: Admin, encode: Callable[[Sequence[bytes]], _Encoded]) -> None:
        """`encode` takes each op's schema as JSON."""
        self._admin, self._encode = admin, encode
        self._revision: int | None = None
        self._encoded = encode([])
        self._refreshes = SharedCalls[_Encoded]()

    async def get(self) -> _Encoded:
        return await self._refreshes.call(None, self._refresh)

    async def _refresh(self) -> _Encoded:
        if (changed := await self._admin.op_schemas(unless_revision=self._revision)) is not None:
            self._revision, self._encoded = changed.revision, self._encode(changed.schemas)
        return self._encoded
