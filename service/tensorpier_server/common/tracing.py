"""What is known of the request that is being served, for the metrics and the log."""

import re
import secrets
import time
from contextvars import ContextVar

from tensorpier_server.tenants.tenant import Caller, Tenant

# It is repeated in headers and log lines as it is.
_SANE_ID = re.compile(r"[A-Za-z0-9_.:;=+/@|{}-]{1,128}")


class Trace:
    """One request, from its headers to its reply. It is the current one from the moment that it is made."""

    __slots__ = ("began", "caller", "count", "ended", "frontend", "is_probe", "known_id", "model", "op", "route")

    def __init__(self, frontend: str, route: str, given_id: str = "", is_probe: bool = False) -> None:
        """`is_probe` marks health checks, scrapes and live views, which would drown out the work that they watch."""
        self.frontend = frontend
        self.route = route
        self.known_id = given_id if given_id and _SANE_ID.fullmatch(given_id) else ""
        self.is_probe = is_probe
        self.began = time.monotonic()
        self.ended = False
        self.count = 1  # more for a stack of requests
        self.caller: Caller | None = None
        self.model = self.op = ""  # as the caller spelled it
        current.set(self)

    @property
    def id(self) -> str:
        """The caller's, or else ours, which is made only if someone asks."""
        if not self.known_id:
            self.known_id = secrets.token_hex(8)
        return self.known_id


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_id() -> str:
    """Empty outside a request."""
    return "" if (trace := current.get()) is None else trace.id


def fault(kind: str, tenant: Tenant | None = None, request_id: str = "") -> dict[str, object]:
    """The `extra` of a log call that the live view should list, for admins and for this tenant."""
    fields = {"fault": kind, "tenant": tenant and tenant.name}
    return {"fields": fields | {"request_id": request_id} if request_id else fields}


def name_caller(caller: Caller) -> None:
    if (trace := current.get()) is not None:
        trace.caller = caller


def count_as(requests: int) -> None:
    if (trace := current.get()) is not None:
        trace.count = requests


def name_target(model: str = "", op: str = "") -> None:
    if (trace := current.get()) is not None:
        trace.model, trace.op = model, op
