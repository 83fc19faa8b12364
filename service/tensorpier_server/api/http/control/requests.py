"""What every control route reads from its request, and the empty response."""

from typing import TypeVar

from fastapi import Request
from typing_extensions import TypedDict

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.http import bodies
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller, Tenant

_Body = TypeVar("_Body")

# A body is parsed in one step on the event loop. These bound that step, and leave room for any valid request.
_MOST_VALUES = 65_536
_MOST_CONTAINERS = 8192


class Done(TypedDict):
    """An empty object: the call has succeeded."""


async def body_of(request: Request, kind: type[_Body]) -> _Body:
    text = (await request.body()).strip() or b"{}"
    if len(text) > _MOST_CONTAINERS and (
        text.count(b",") > _MOST_VALUES or text.count(b"[") + text.count(b"{") > _MOST_CONTAINERS
    ):
        raise Cause.TOO_LARGE.error(
            f"the JSON has over {_MOST_VALUES} values, or over {_MOST_CONTAINERS} lists and objects"
        )
    return bodies.parse(text, kind, has_floats=issubclass(kind, bodies.OpParams))


def context_of(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    return context


def caller_of(request: Request) -> Caller:
    return context_of(request).caller


def tenant_of(request: Request) -> Tenant:
    return caller_of(request).tenant
