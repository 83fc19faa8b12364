"""gRPC replies that carry tensors. They are assembled with one copy of each, where protobuf would make four."""

import io
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol import accelerator_pb, inference_pb, tensors
from tensorpier.protocol.detached import CHUNK_BYTES, Filler
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import MAX_GRPC_TENSOR_BYTES, Array, Buffer, Shape
from tensorpier_server.api import rules
from tensorpier_server.api.extensions import Extensions
from tensorpier_server.api.grpc.message_fields import as_field
from tensorpier_server.engine.messages import Response
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES
from tensorpier_server.ops.operands import DType
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.tenants.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

FINAL = "triton_final_response"
_Response = inference_pb.ModelInferResponse
# One message is filled anew for each reply, as building its map would cost more than all the rest.
_timing = _Response()
_timing_parameters: dict[str, inference_pb.InferParameter] = {}


class SerializedReply(NamedTuple):
    """A message's bytes, which a handler may return in place of the message."""

    wire: bytes

    def SerializeToString(self) -> bytes:
        return self.wire


async def infer_reply(
    request_id: str, response: Response, caller: Caller, extensions: Extensions | None, on_stream: bool
) -> SerializedReply:
    """A `ModelInferResponse`, or on a stream a message that holds one. An output in a region has empty contents."""
    model, final = response.model, response.final if on_stream else None
    assert model is not None
    in_regions: Container[str] = ()
    if extensions is not None:
        response, in_regions = await extensions.finish(response), extensions.in_regions
    parts: list[Buffer] = [_serialized_head(model.name, model.version, final), _serialized_timing(response)]
    if request_id:
        parts += as_field(_Response.ID_FIELD_NUMBER, [request_id.encode()])
    size = 0
    for name, array in response.outputs.items():
        parts.append(_serialized_output(name, array.dtype, array.shape))
        data: Buffer = b""
        if name not in in_regions:
            data = tensors.to_raw(array) if array.nbytes <= LOOP_BYTES else await _to_raw(array, caller)
        parts += as_field(_Response.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, [data])
        size += len(data)
    _check_size(size)
    if on_stream:
        parts = as_field(inference_pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, parts)
    return SerializedReply(b"".join(parts)) if size < LOOP_BYTES else await _join(parts, caller)


# Messages that follow each other on the wire read as one, so the parts that repeat are serialized once.


@lru_cache(1024)
def _serialized_head(model: str, version: str, final: bool | None) -> bytes:
    head = _Response(model_name=model, model_version=version)
    if final is not None:
        head.parameters[FINAL].bool_param = final
    return head.SerializeToString()


@lru_cache(4096)
def _serialized_output(name: str, dtype: DType, shape: Shape) -> bytes:
    element = rules.output_type(name, np.empty(0, dtype), open_protocol=True)
    return _Response(outputs=[{"name": name, "datatype": element.name, "shape": shape}]).SerializeToString()


def _serialized_timing(response: Response) -> bytes:
    if not (figures := rules.timing(response)):
        return b""
    for name, microseconds in figures.items():
        if (parameter := _timing_parameters.get(name)) is None:
            parameter = _timing_parameters[name] = _timing.parameters[name]
        parameter.int64_param = microseconds
    return _timing.SerializeToString()


async def tensors_reply(response: Response, context: RequestContext, in_field: int | None = None) -> SerializedReply:
    """A `TensorsResponse` with its outputs' data inside, or a message that has one `in_field`."""
    figures: dict[str, Any] = rules.timing(response)
    head = accelerator_pb.TensorsResponse(stackable=response.stackable, request_id=context.id, **figures)
    if response.kept_as is None:
        _check_size(size_of(response.outputs))
    else:
        head.lease_seconds = response.lease_seconds
    parts: list[Buffer] = [head.SerializeToString()]
    for name, array in response.outputs.items():
        output = accelerator_pb.Tensor(name=name, datatype=ElementType.of(array.dtype).name, shape=array.shape)
        data = []
        if response.kept_as is None:
            data = as_field(output.DATA_FIELD_NUMBER, [await _to_raw(array, context.caller)])
        else:
            output.resident = response.kept_as[name]
        parts += as_field(head.OUTPUTS_FIELD_NUMBER, [output.SerializeToString(), *data])
    return await _join(parts if in_field is None else as_field(in_field, parts), context.caller)


def chunk_messages(number: int, parts: list[memoryview]) -> Iterator[bytes]:
    """Messages that hold the bytes of `parts`, a chunk each, in the field of this number."""
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            yield b"".join(as_field(number, [part[start : start + CHUNK_BYTES]]))


def _check_size(size: int) -> None:
    if size > MAX_GRPC_TENSOR_BYTES:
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
