"""Ties log records to the request that is being served."""

from contextvars import ContextVar
from typing import Protocol


class TracedRequest(Protocol):
    """What the log needs of a request's context."""

    ended: bool

    @property
    def id(self) -> str: ...


class _Tenant(Protocol):
    name: str


current: ContextVar[TracedRequest | None] = ContextVar("request", default=None)


def current_id() -> str:
    """Empty outside a request, and in a task that has outlived the request that started it."""
    return "" if (request := current.get()) is None or request.ended else request.id


def fault(kind: str, tenant: _Tenant | None = None, request_id: str = "") -> dict[str, object]:
    """The `extra` of a log call that the live view should list as a fault, for admins and for this tenant."""
    fields = {"fault": kind, "tenant": tenant.name if tenant else None}
    return {"fields": fields | {"request_id": request_id} if request_id else fields}
