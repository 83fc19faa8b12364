"""The one object that goes with a request from its front end to the scheduler."""

import math
import os

from msgspec import Struct

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.residency import Residency
from tensorpier_server.tenants.in_flight import UNCOUNTED
from tensorpier_server.tenants.tenant import Caller
from tensorpier_server.tenants.timeline import Timeline

# ODLA has no status for a client that stopped waiting. This is the nearest, and what a gRPC deadline gives.
CANCELLED = Cause.TIMEOUT.error("the caller stopped waiting")
_TRACE = ("frontend", "route", "model", "op", "known_id", "operation", "traceparent", "tracestate")
_LONGEST_TRACED = 1024


class RequestExtras(Struct, frozen=True, array_like=True, gc=False):
    """What few requests have, and a Python model may read. Every step of an ensemble gets the same."""

    id: str = ""  # the `id` in its body
    parameters: dict[str, str | int | float | bool] = {}  # without those that the server itself reads
    sequence_id: int | str = 0  # 0 and "" stand for none
    sequence_start: bool = False
    sequence_end: bool = False


class RequestContext:
    """Who sent a request, how long it may take, what it holds, and its trace.

    Times are on the scheduler's clock. All the jobs of one request share its context.
    """

    # Most requests keep these defaults, so they are the class's and cost a request nothing.
    deadline = math.inf
    timeout: float | None = None  # the seconds that `deadline` allowed when it was set, for messages
    has_own_timeout = False  # it has the `timeout` parameter, which may override a model's queue timeout
    waited = 0.0  # the seconds for which it waited, unparsed, for its first turn of the event loop
    priority = 0  # 1 is the most urgent, and 0 the default
    keep: Residency | None = None  # whether its outputs stay on the server
    on_stream = False  # its stream's window bounds how many wait, so without a deadline it may wait for any time
    stacked = 1  # how many requests its client has joined along their rows
    under_way = False  # an earlier job of it has run, so the next is not refused and goes before its client's new work
    extras: RequestExtras | None = None
    reservation = UNCOUNTED
    payloads: list[memoryview] | None = None  # the tensors' bytes of a large gRPC message, until they are staged
    decoded_bytes = 0  # what its gRPC inputs take beyond their wire form: typed contents, and strings as objects

    # For the metrics, the log and the trace.
    frontend = route = ""
    model = op = ""  # as the client spelled them
    known_id = ""  # empty unless the client sent an id or `id` has made one
    is_probe = False  # a health check, scrape or live view, which would drown out the work that it watches
    timeline: Timeline | None = None  # only where there is an access log, or traces
    operation = traceparent = tracestate = ""  # only where there are traces: its span's name, and the W3C's headers
    ended = False

    def __init__(self, caller: Caller, arrived: float) -> None:
        self.caller = caller
        self.opened_at = arrived  # when its first bytes came; its latency counts from here
        self.arrived = arrived  # when the engine had all of it; its queue time counts from here

    @property
    def id(self) -> str:
        """The client's request id, or else one that is made on first use."""
        if not self.known_id:
            self.known_id = os.urandom(8).hex()
        return self.known_id

    def trace(self) -> dict[str, object]:
        """What the metrics and the log need beside the caller, for `restore` in another process."""
        texts = {name: getattr(self, name)[:_LONGEST_TRACED] for name in _TRACE}
        return texts | {"stacked": self.stacked, "opened_at": self.opened_at}

    def restore(self, trace: dict[str, object]) -> None:
        for name, value in trace.items():
            setattr(self, name, value)

    def set_timeout(self, seconds: float, now: float) -> None:
        """Bring the deadline forward to `seconds` from `now`, unless it is earlier already."""
        if now + seconds < self.deadline:
            self.deadline, self.timeout = now + seconds, seconds

    def timed_out(self) -> OdlaError:
        """The error for a deadline that has passed."""
        return timed_out(self.timeout or 0.0)


def timed_out(timeout: float) -> OdlaError:
    return Cause.TIMEOUT.error(f"the timeout of {round(timeout * 1e6)} microseconds ({timeout:g} s) ran out")
