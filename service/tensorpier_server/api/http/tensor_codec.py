"""Bodies that carry tensors: a JSON part, then the bytes of whichever tensors are binary."""

import math
from collections.abc import Callable, Container
from typing import TypeVar

import msgspec

from tensorpier.protocol import headers, tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array, Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.http import bodies, json_tensors
from tensorpier_server.api.http.exchange import JSON, SUCCESS, Reply, Request, header
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.api.staging import Stage, on_heap
from tensorpier_server.engine.messages import Inputs, ModelInfo, Response
from tensorpier_server.spec.signature import FREE
from tensorpier_server.spec.tensors import Tensors

_Body = TypeVar("_Body", bodies.InferRequest, bodies.RunOpRequest, bodies.PutRequest, bodies.CreateRequest)

JSON_LENGTH = headers.JSON_LENGTH.encode()
_BINARY_HEADERS = header("content-type", "application/octet-stream") + SUCCESS + JSON_LENGTH + b": %d\r\n"
_LONGEST_LENGTH = 19


def json_length(stated: bytes, body_bytes: int) -> int | None:
    """The value of the header `JSON_LENGTH`, or None if it is not a length within the body."""
    return int(stated) if stated.isdigit() and len(stated) <= _LONGEST_LENGTH and int(stated) <= body_bytes else None


def split(request: Request) -> tuple[Buffer, Buffer]:
    """The JSON part of a request's body, and the binary part."""
    body = request.body
    if request.staged is not None:
        return body, request.staged
    if (stated := request.head.headers.get(JSON_LENGTH)) is None:
        return body, b""
    if (length := json_length(stated, len(body))) is None:
        raise Cause.BAD_REQUEST.error(
            f"Inference-Header-Content-Length is {quoted(stated.decode('latin-1'))}, "
            f"but must be a number of bytes within the body's {len(body)}"
        )
    view = memoryview(body)
    return view[:length], view[length:]


def decode(
    json: Buffer, binary: Buffer, kind: type[_Body], open_protocol: bool, stage: Stage = on_heap
) -> tuple[_Body, Inputs]:
    """The parsed JSON, and the inputs but for those in a shared-memory region. Binary ones are views of `binary`."""
    parsed = bodies.parse(bytes(json), kind)
    rules.limit_tensors(parsed.inputs)
    inputs: list[tuple[str, Array | str]] = []
    position = 0
    for index, tensor in enumerate(parsed.inputs):
        label = rules.input_label(tensor.name, index)
        text = bytes(tensor.data)
        has_data = text not in (b"", b"null")
        size = None
        if tensor.parameters is not None:
            size = tensor.parameters.binary_data_size
            if tensor.parameters.shared_memory_region is not None:
                if kind is not bodies.InferRequest:
                    raise Cause.NOT_OFFERED.error(f"{label} names a shared-memory region, which only a model can take")
                rules.only_in_region(label, has_data or size is not None or tensor.resident is not None)
                continue
        if tensor.resident is not None:
            rules.only_resident(label, has_data or size is not None)
            inputs.append((tensor.name, tensor.resident))
            continue
        element, shape = type_and_shape(label, tensor, open_protocol)
        if has_data == (size is not None):
            raise Cause.BAD_REQUEST.error(f"{label} needs either data or the parameter binary_data_size, and not both")
        if size is None:
            array = json_tensors.decode(label, element, shape, text, stage)
        elif position + size > len(binary):
            raise Cause.BAD_REQUEST.error(
                f"{label} has a binary_data_size of {size}, "
                f"but only {len(binary) - position} bytes are left in the body"
            )
        else:
            array = tensors.from_raw(label, element, shape, memoryview(binary)[position : position + size])
            position += size
        inputs.append((tensor.name, array))
    if position != len(binary):
        raise Cause.BAD_REQUEST.error(
            f"{len(binary)} bytes follow the JSON, but binary_data_size adds up to {position}"
        )
    return parsed, inputs


def type_and_shape(label: str, tensor: bodies.Input, open_protocol: bool) -> tuple[ElementType, list[int]]:
    if tensor.datatype is None or tensor.shape is None:
        raise Cause.BAD_REQUEST.error(f"{label} lacks its `{'shape' if tensor.datatype else 'datatype'}`")
    return rules.input_type(label, tensor.datatype, open_protocol), tensor.shape


def decode_bare(body: Buffer, model: ModelInfo) -> tuple[str, Array]:
    """The one input of a model, from a body that has no JSON part."""
    specs = list(model.signature.inputs.values())
    shape = specs[0].dims() if len(specs) == 1 else []
    if model.has_rows and shape.count(FREE) > 1:
        shape[0] = 1
    if len(specs) != 1 or shape.count(FREE) > 1:
        raise Cause.BAD_REQUEST.error("a body without JSON needs a model of one input with at most one free dimension")
    name, element = specs[0].name, specs[0].element
    label = rules.input_label(name, 0)
    if element is ElementType.BYTES:
        return name, tensors.string_tensor(label, [abs(size) for size in shape], [bytes(body)])
    free_size = len(body) // max(1, abs(math.prod(shape)) * element.dtype.itemsize)
    return name, tensors.from_raw(label, element, [free_size if size == FREE else size for size in shape], body)


def is_heavy(outputs: Tensors, as_binary: Callable[[str], bool]) -> bool:
    """Whether encoding these takes long enough to hold up other requests."""
    return any(
        array.nbytes > LOOP_BYTES and (array.dtype.hasobject or not as_binary(name)) for name, array in outputs.items()
    )


def encode(
    head: bodies.InferResponse | bodies.TensorsResponse,
    response: Response,
    as_binary: Callable[[str], bool],
    open_protocol: bool,
    in_regions: Container[str] = (),
) -> Reply:
    """Fill `head` with the response's outputs. Binary ones follow it as views of the results' own memory."""
    blobs: list[Buffer] = []
    head.parameters.update(rules.timing(response))
    for name, array in response.outputs.items():
        element = rules.output_type(name, array, open_protocol)
        output = bodies.Output(name, element.name, array.shape)
        if response.kept_as is not None:
            output.resident = response.kept_as[name]
            head.parameters["lease_seconds"] = response.lease_seconds
        elif name in in_regions:
            pass  # not even its parameters, on which perf_analyzer would fail
        elif as_binary(name):
            blobs.append(tensors.to_raw(array))
            output.parameters = bodies.BinarySize(len(blobs[-1]))
        else:
            output.data = msgspec.Raw(json_tensors.encode(f"output {name!r}", element, array))
        head.outputs.append(output)
    json = msgspec.json.encode(head)
    if not blobs:
        return Reply(200, JSON + SUCCESS, [json], len(json))
    return Reply(200, _BINARY_HEADERS % len(json), [json, *blobs], len(json) + sum(map(len, blobs)))
