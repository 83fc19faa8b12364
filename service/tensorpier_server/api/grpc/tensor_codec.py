"""Tensors in gRPC messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorpier.protocol import accelerator_pb, inference_pb, tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import MAX_GRPC_TENSOR_BYTES, Array
from tensorpier_server.api import rules
from tensorpier_server.api.extensions import REGION
from tensorpier_server.api.numbers import CHUNK_VALUES, narrow, require_values
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.engine.messages import Inputs, Response
from tensorpier_server.spec.tensors import Tensors, size_of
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


async def decode_open(request: inference_pb.ModelInferRequest, caller: Caller) -> list[tuple[str, Array]]:
    """Inputs in a shared-memory region are left out."""
    raw = request.raw_input_contents
    inline = [tensor for tensor in request.inputs if REGION not in tensor.parameters]
    if raw and len(raw) != len(inline):
        raise _mixed_contents(len(inline), len(raw))
    inputs = []
    for position, tensor in enumerate(inline):
        name, shape = tensor.name, tensor.shape[:]
        label = rules.input_label(name, position)
        element = rules.input_type(label, tensor.datatype, open_protocol=True)
        if not raw:
            heavy = tensors.element_count(label, shape) > CHUNK_VALUES
            array = await off_loop_if(heavy, caller, _from_contents, label, element, shape, tensor.contents)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise _mixed_contents(len(inline), len(raw))
        else:
            array = await _from_raw(label, element, shape, raw[position], caller)
        inputs.append((name, array))
    return inputs


async def decode(given: Sequence[accelerator_pb.Tensor], caller: Caller) -> Inputs:
    rules.limit_tensors(given)
    inputs: list[tuple[str, Array | str]] = []
    for position, tensor in enumerate(given):
        label = rules.input_label(tensor.name, position)
        if tensor.resident:
            rules.only_resident(label, bool(tensor.data))
            inputs.append((tensor.name, tensor.resident))
            continue
        element = rules.input_type(label, tensor.datatype, open_protocol=False)
        inputs.append((tensor.name, await _from_raw(label, element, tensor.shape[:], tensor.data, caller)))
    return inputs


async def encode(answer: Response, caller: Caller) -> accelerator_pb.TensorsResponse:
    figures: dict[str, Any] = rules.timing(answer)
    response = accelerator_pb.TensorsResponse(**figures)
    if answer.kept_as is None:
        check_size(answer.outputs)
    else:
        response.lease_seconds = answer.lease_seconds
    for name, array in answer.outputs.items():
        output = response.outputs.add(name=name, datatype=ElementType.of(array.dtype).name, shape=array.shape)
        if answer.kept_as is None:
            output.data = await _to_raw(array, caller)
        else:
            output.resident = answer.kept_as[name]
    return response


def _mixed_contents(inputs: int, raw_entries: int) -> OdlaError:
    return Cause.BAD_REQUEST.error(
        f"{inputs} inputs outside shared memory came with {raw_entries} raw_input_contents; "
        "give one raw entry for each, or contents in each, but not both"
    )


def check_size(outputs: Tensors) -> None:
    if (size := size_of(outputs)) > MAX_GRPC_TENSOR_BYTES:
        raise Cause.TOO_LARGE.error(
            f"the result is {size} bytes, over gRPC's limit of {MAX_GRPC_TENSOR_BYTES}; use HTTP"
        )


async def _from_raw(label: str, element: ElementType, shape: Sequence[int], raw: bytes, caller: Caller) -> Array:
    heavy = element is ElementType.BYTES and len(raw) > LOOP_BYTES
    return await off_loop_if(heavy, caller, tensors.from_raw, label, element, shape, raw)


async def _to_raw(array: Array, caller: Caller) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    return bytes(await off_loop_if(array.nbytes > LOOP_BYTES, caller, tensors.to_raw, array))


def _from_contents(
    label: str, element: ElementType, shape: Sequence[int], contents: inference_pb.InferTensorContents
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
    array = np.empty(count, element.dtype)
    for start in range(0, count, CHUNK_VALUES):
        array[start : start + CHUNK_VALUES] = narrow(label, element, values[start : start + CHUNK_VALUES])
    return array.reshape(shape)
