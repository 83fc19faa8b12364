"""What every control route reads from its request, and the empty response."""

from typing import TypeVar

from fastapi import Request
from typing_extensions import TypedDict

from tensorpier_server.api.http import bodies
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller, Tenant

_Body = TypeVar("_Body")


class Done(TypedDict):
    """An empty object: the call has succeeded."""


async def body_of(request: Request, kind: type[_Body]) -> _Body:
    return await bodies.parse_optional(bytes_of(request), kind)


def bytes_of(request: Request) -> bytes:
    """The request's body. Starlette's `body()` would copy it."""
    body: bytes = request.scope["request"].body
    return body


def context_of(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    return context


def caller_of(request: Request) -> Caller:
    return context_of(request).caller


def tenant_of(request: Request) -> Tenant:
    return caller_of(request).tenant
