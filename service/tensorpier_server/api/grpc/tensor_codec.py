"""Decodes the tensors of gRPC requests. A large one is copied once, from the message into shared memory."""

from collections.abc import Sequence
from typing import Any

from tensorpier.protocol import accelerator_pb, inference_pb, tensors
from tensorpier.protocol.detached import Filler
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.extensions import REGION
from tensorpier_server.api.grpc.message_fields import payload
from tensorpier_server.api.numbers import CHUNK_VALUES, narrow, require_values
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.api.staging import Stage, on_heap
from tensorpier_server.engine.messages import Inputs
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES, SHARED_BYTES
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller

_CONTENTS_FIELDS = {
    ElementType.BOOL: "bool_contents",
    ElementType.INT8: "int_contents",
    ElementType.INT16: "int_contents",
    ElementType.INT32: "int_contents",
    ElementType.INT64: "int64_contents",
    ElementType.UINT8: "uint_contents",
    ElementType.UINT16: "uint_contents",
    ElementType.UINT32: "uint_contents",
    ElementType.UINT64: "uint64_contents",
    ElementType.FP32: "fp32_contents",
    ElementType.FP64: "fp64_contents",
    ElementType.BYTES: "bytes_contents",
}


async def decode_open(
    request: inference_pb.ModelInferRequest, context: RequestContext, stage: Stage
) -> list[tuple[str, Array]]:
    """The inputs of a request in the Open Inference Protocol, but for those in a shared-memory region."""
    raw, caller = request.raw_input_contents, context.caller
    inline = [tensor for tensor in request.inputs if REGION not in tensor.parameters]
    if raw and len(raw) != len(inline):
        raise _mixed_contents(len(inline), len(raw))
    contents = await _stage_all(raw[:], context, stage)
    inputs = []
    for position, tensor in enumerate(inline):
        name, shape = tensor.name, tensor.shape[:]
        label = rules.input_label(name, position)
        element = rules.input_type(label, tensor.datatype, open_protocol=True)
        if not raw:
            heavy = tensors.element_count(label, shape) > CHUNK_VALUES
            array = await off_loop_if(heavy, caller, _from_contents, label, element, shape, tensor.contents, stage)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise _mixed_contents(len(inline), len(raw))
        else:
            array = await _from_raw(label, element, shape, contents[position], caller)
        inputs.append((name, array))
    return inputs


async def decode(given: Sequence[accelerator_pb.Tensor], context: RequestContext, stage: Stage = on_heap) -> Inputs:
    """The inputs of a request to `tensorpier.v1`."""
    rules.limit_tensors(given)
    contents = await _stage_all([tensor.data for tensor in given], context, stage)
    inputs: list[tuple[str, Array | str]] = []
    for position, tensor in enumerate(given):
        label = rules.input_label(tensor.name, position)
        if tensor.resident:
            rules.only_resident(label, bool(contents[position]))
            inputs.append((tensor.name, tensor.resident))
            continue
        element = rules.input_type(label, tensor.datatype, open_protocol=False)
        inputs.append(
            (tensor.name, await _from_raw(label, element, tensor.shape[:], contents[position], context.caller))
        )
    return inputs


async def _stage_all(values: list[bytes], context: RequestContext, stage: Stage) -> list[Buffer]:
    """The bytes for which these fields stand, with the large ones copied to staged memory."""
    payloads, context.payloads = context.payloads, None
    contents: list[Buffer] = []
    sources, rooms = [], []
    for value in values:
        if len(data := payload(value, payloads)) < SHARED_BYTES:
            contents.append(bytes(data))
        else:
            sources.append(data)
            rooms.append(stage(len(data)).data)
            contents.append(rooms[-1])
    if rooms:
        filler = Filler(rooms)
        await off_loop_if(filler.missing >= COPIED_ON_LOOP_BYTES, context.caller, filler.add, *sources)
    return contents


def _mixed_contents(inputs: int, raw_entries: int) -> OdlaError:
    return Cause.BAD_REQUEST.error(
        f"{inputs} inputs outside shared memory came with {raw_entries} raw_input_contents; "
        "give one raw entry for each, or contents in each, but not both"
    )


async def _from_raw(label: str, element: ElementType, shape: Sequence[int], raw: Buffer, caller: Caller) -> Array:
    heavy = element is ElementType.BYTES and len(raw) > LOOP_BYTES
    return await off_loop_if(heavy, caller, tensors.from_raw, label, element, shape, raw)


def _from_contents(
    label: str, element: ElementType, shape: Sequence[int], contents: inference_pb.InferTensorContents, stage: Stage
) -> Array:
    count = tensors.element_count(label, shape)
    field = _CONTENTS_FIELDS.get(element)
    filled = [descriptor.name for descriptor, _ in contents.ListFields()]
    if field is None and (count or filled):
        raise Cause.BAD_REQUEST.error(
            f"{label} is {element.name}, which has no contents field; send it as raw data in raw_input_contents"
        )
    if filled not in ([], [field]):
        raise Cause.BAD_REQUEST.error(f"{label} is {element.name}, which goes in {field}, but {', '.join(filled)} came")
    values: Any = getattr(contents, field) if field else []
    if element is ElementType.BYTES:
        return tensors.string_tensor(label, shape, values)
    require_values(label, shape, len(values))
    array = stage(count * element.dtype.itemsize).view(element.dtype)
    for start in range(0, count, CHUNK_VALUES):
        array[start : start + CHUNK_VALUES] = narrow(label, element, values[start : start + CHUNK_VALUES])
    return array.reshape(shape)
