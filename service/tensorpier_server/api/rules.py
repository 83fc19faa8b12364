"""The checks and parameters that every transport treats in the same way."""

import math
import time
from collections.abc import Sized

from tensorpier.protocol import headers
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.messages import Response
from tensorpier_server.tenants.request_context import RequestContext

MAX_TENSORS = 1024


def residency(keep: str | bool | None) -> Residency | None:
    if isinstance(keep, str) and keep.lower() not in ("", "true", "false"):
        return Residency.named(keep)
    return Residency.PERSISTENT if str(keep).lower() == "true" else None


def timing(response: Response) -> dict[str, int]:
    """The parameters in which a response says how long its request waited and ran."""
    waited, ran = response.queue_seconds, response.device_seconds
    if waited is None or ran is None:
        return {}
    return {"queue_time_us": round(waited * 1e6), "device_time_us": round(ran * 1e6)}


def only_resident(label: str, has_data: bool) -> None:
    if has_data:
        raise Cause.BAD_REQUEST.error(f"{label} names a resident tensor, so it cannot also have data")


def set_stacked(context: RequestContext, count: int) -> None:
    if count > 1 and context.extras is not None and context.extras.sequence_id:
        raise Cause.BAD_REQUEST.error("the requests of a sequence cannot be stacked")
    context.stacked = count


def set_schedule(context: RequestContext, timeout_microseconds: int, priority: int) -> None:
    """Apply the parameters `timeout` and `priority`, of which 0 means the default."""
    if timeout_microseconds < 0 or priority < 0:
        raise Cause.BAD_REQUEST.error("the parameters timeout (in microseconds) and priority cannot be negative")
    context.priority = priority
    if timeout_microseconds:
        context.has_own_timeout = True
        set_timeout(context, timeout_microseconds / 1e6)


def set_timeout(context: RequestContext, seconds: float) -> None:
    """Apply a timeout from a request's body. It has been running while the request waited to be parsed."""
    context.set_timeout(seconds, time.perf_counter() - context.waited)
    if seconds <= context.waited:
        raise context.timed_out()


def only_in_region(label: str, has_data: bool) -> None:
    if has_data:
        raise Cause.BAD_REQUEST.error(f"{label} names a shared-memory region, so it cannot also have data")


def limit_tensors(*lists: Sized) -> None:
    if (count := max(map(len, lists))) > MAX_TENSORS:
        raise Cause.BAD_REQUEST.error(f"the request lists {count} inputs or outputs; the limit is {MAX_TENSORS}")


def input_label(name: str, position: int) -> str:
    return f"input {quoted(name) if name else position}"


def input_type(label: str, datatype: str, open_protocol: bool) -> ElementType:
    try:
        element = ElementType.named(datatype)
    except OdlaError as unknown:
        raise unknown.cause.error(f"{label} has the {unknown}") from None
    if open_protocol and not element.in_open_protocol:
        raise _only_on_v1(label, element)
    return element


def output_type(name: str, array: Array, open_protocol: bool) -> ElementType:
    element = ElementType.of(array.dtype)
    if open_protocol and not element.in_open_protocol:
        raise _only_on_v1(f"output {name!r}", element)
    return element


def retry_after_ms(error: OdlaError) -> int:
    return round((error.retry_after or 0) * 1000)


def retry_headers(error: OdlaError) -> list[tuple[str, str]]:
    """The HTTP headers or gRPC metadata that say how long to wait, if the error does."""
    if error.retry_after is None:
        return []
    seconds, milliseconds = math.ceil(error.retry_after), retry_after_ms(error)
    return [(headers.RETRY_AFTER, str(seconds)), (headers.RETRY_AFTER_MS, str(milliseconds))]


def request_too_large(size: str, limit: int) -> OdlaError:
    return Cause.TOO_LARGE.error(f"the request is {size} bytes, over the limit of {limit} (max_request)")


def _only_on_v1(label: str, element: ElementType) -> OdlaError:
    return Cause.BAD_DTYPE.error(f"{label} is {element.name}, which the Open Inference Protocol lacks; use /v1")
