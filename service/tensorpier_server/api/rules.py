"""What both doors apply to a request in the same way."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.targets import Caller, Urgency

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

_CLIENT_NAME_LENGTH = 128
# Decoding or encoding more than this happens on a thread, so that other requests are not held up.
LOOP_BYTES = 64 * 1024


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


async def off_loop_if(heavy: bool, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    return await asyncio.to_thread(work, *arguments) if heavy else work(*arguments)


def _only_on_v1(label: str, element: ElementType) -> OdlaError:
    return Cause.BAD_DTYPE.error(f"{label} is {element.name}, which the Open Inference Protocol lacks; use /v1")
