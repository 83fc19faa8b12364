"""gRPC replies that carry tensors. They are assembled with one copy of each, where protobuf would make four."""

import io
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from tensorpier.protocol import accelerator_pb, inference_pb, tensors
from tensorpier.protocol.detached import CHUNK_BYTES, Filler
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import MAX_GRPC_TENSOR_BYTES, Array, Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.grpc.message_fields import as_field
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.engine.messages import Response
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES
from tensorpier_server.spec.tensors import Tensors, size_of
from tensorpier_server.tenants.tenant import Caller


class SerializedReply(NamedTuple):
    """A message's bytes, which a handler may return in place of the message."""

    wire: bytes

    def SerializeToString(self) -> bytes:
        return self.wire


async def infer_reply(
    head: inference_pb.ModelInferResponse,
    response: Response,
    caller: Caller,
    in_regions: Container[str],
    on_stream: bool,
) -> SerializedReply:
    """`head` with the response's outputs. Those `in_regions` have been written there, and get empty contents."""
    outputs = response.outputs
    _check_size({name: outputs[name] for name in outputs if name not in in_regions} if in_regions else outputs)
    for name, microseconds in rules.timing(response).items():
        head.parameters[name].int64_param = microseconds
    contents: list[Buffer] = []
    for name, array in outputs.items():
        element = rules.output_type(name, array, open_protocol=True)
        head.outputs.add(name=name, datatype=element.name, shape=array.shape)
        data = b"" if name in in_regions else await _to_raw(array, caller)
        contents += as_field(head.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, [data])
    parts = [head.SerializeToString(), *contents]
    if on_stream:
        parts = as_field(inference_pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, parts)
    return await _join(parts, caller)


async def tensors_reply(response: Response, caller: Caller, in_field: int | None = None) -> SerializedReply:
    """A `TensorsResponse` with its outputs' data inside, or a message that has one `in_field`."""
    figures: dict[str, Any] = rules.timing(response)
    head = accelerator_pb.TensorsResponse(stackable=response.stackable, **figures)
    if response.kept_as is None:
        _check_size(response.outputs)
    else:
        head.lease_seconds = response.lease_seconds
    parts: list[Buffer] = [head.SerializeToString()]
    for name, array in response.outputs.items():
        output = accelerator_pb.Tensor(name=name, datatype=ElementType.of(array.dtype).name, shape=array.shape)
        data = []
        if response.kept_as is None:
            data = as_field(output.DATA_FIELD_NUMBER, [await _to_raw(array, caller)])
        else:
            output.resident = response.kept_as[name]
        parts += as_field(head.OUTPUTS_FIELD_NUMBER, [output.SerializeToString(), *data])
    return await _join(parts if in_field is None else as_field(in_field, parts), caller)


def chunk_messages(number: int, parts: list[memoryview]) -> Iterator[bytes]:
    """Messages that hold the bytes of `parts`, a chunk each, in the field of this number."""
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            yield b"".join(as_field(number, [part[start : start + CHUNK_BYTES]]))


def _check_size(outputs: Tensors) -> None:
    if (size := size_of(outputs)) > MAX_GRPC_TENSOR_BYTES:
        raise Cause.TOO_LARGE.error(
            f"the result is {size} bytes, over gRPC's limit of {MAX_GRPC_TENSOR_BYTES}; use HTTP"
        )


async def _to_raw(array: Array, caller: Caller) -> Buffer:
    if array.nbytes > LOOP_BYTES and (array.dtype.hasobject or not array.flags.c_contiguous):
        return await off_loop_if(True, caller, tensors.to_raw, array)
    return tensors.to_raw(array)


async def _join(parts: list[Buffer], caller: Caller) -> SerializedReply:
    if (size := sum(map(len, parts))) < COPIED_ON_LOOP_BYTES:
        return SerializedReply(b"".join(parts))
    return SerializedReply(await off_loop_if(True, caller, _join_without_the_gil, parts, size))


def _join_without_the_gil(parts: list[Buffer], size: int) -> bytes:
    """The library takes only `bytes`. A `BytesIO` lets numpy fill one, and gives it up without a copy."""
    joined = io.BytesIO(bytes(size))
    Filler([joined.getbuffer()]).add(*parts)
    return joined.getvalue()
