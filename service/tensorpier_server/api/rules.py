"""What both doors apply to a request in the same way."""

from collections.abc import Sized

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.targets import Caller, Urgency

_CLIENT_NAME_LENGTH = 128
_MAX_TENSORS = 1024


def caller(client: str, peer_host: str) -> Caller:
    return Caller(client[:_CLIENT_NAME_LENGTH] or peer_host)


def urgency(timeout_microseconds: int, priority: int) -> Urgency:
    if timeout_microseconds < 0 or priority < 0:
        raise Cause.BAD_REQUEST.error("the parameters timeout (in microseconds) and priority cannot be negative")
    return Urgency(timeout_microseconds / 1e6 or None, priority)


def refuse_sequences(sequence_id: object, start: object, end: object) -> None:
    if sequence_id:
        raise Cause.NOT_OFFERED.error("sequences are not offered; leave sequence_id out")
    if start or end:
        raise Cause.BAD_REQUEST.error("sequence_start and sequence_end need a sequence_id")


def refuse_extensions(label: str, shared_memory_region: object, classification: object = None) -> None:
    if shared_memory_region:
        raise Cause.NOT_OFFERED.error(f"{label} names a shared-memory region, but shared memory is not offered")
    if classification:
        raise Cause.NOT_OFFERED.error(f"{label} asks for classification, which is not offered")


def limit_tensors(*lists: Sized) -> None:
    if (count := max(map(len, lists))) > _MAX_TENSORS:
        raise Cause.BAD_REQUEST.error(f"the request lists {count} inputs or outputs; the limit is {_MAX_TENSORS}")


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


def request_too_large(size: str, limit: int) -> OdlaError:
    return Cause.TOO_LARGE.error(f"the request is {size} bytes, over the limit of {limit} (max_request)")


def _only_on_v1(label: str, element: ElementType) -> OdlaError:
    return Cause.BAD_DTYPE.error(f"{label} is {element.name}, which the Open Inference Protocol lacks; use /v1")
