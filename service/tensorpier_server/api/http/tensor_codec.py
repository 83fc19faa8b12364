"""Bodies that carry tensors: a JSON part, then the bytes of whichever tensors are binary."""

import math
from collections.abc import AsyncIterator, Callable, Container, Iterable, Iterator
from functools import partial
from typing import TypeVar, cast

import msgspec
import numpy as np

from tensorpier.protocol import headers, tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array, Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.decoding import TENSORS_IN_A_TURN, copy_in_turns, read_raw, reserve_decoded
from tensorpier_server.api.http import bodies, compression, json_tensors
from tensorpier_server.api.http.exchange import JSON, SUCCESS, Reply, Request, gather, header
from tensorpier_server.api.staging import Stage
from tensorpier_server.engine.messages import Inputs, ModelInfo, Response
from tensorpier_server.spec.signature import FREE
from tensorpier_server.tenants.offloading import LOOP_BYTES
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.turns import next_turn

_Body = TypeVar("_Body", bodies.InferRequest, bodies.RunOpRequest, bodies.PutRequest, bodies.CreateRequest)

JSON_LENGTH = headers.JSON_LENGTH.encode()
_BINARY_HEADERS = header("content-type", "application/octet-stream") + SUCCESS + JSON_LENGTH + b": %d\r\n"
_LONGEST_LENGTH = 19
_NO_DATA = msgspec.Raw()
_TURN_AFTER_BYTES = 2048
_GAP = b"\0"  # stands for long data in a reply's JSON, which has no such byte of its own
_PIECE_BYTES = 32 * 1024
_LENGTH_BYTES = 4  # before each raw string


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


async def decode(
    json: Buffer,
    binary: Buffer,
    kind: type[_Body],
    open_protocol: bool,
    stage: Stage,
    context: RequestContext,
    limit: int,
) -> tuple[_Body, Inputs]:
    """The parsed JSON, and the inputs but for those in a shared-memory region. Binary ones are views of `binary`."""
    parsed = await bodies.parse(json, kind)
    rules.limit_tensors(parsed.inputs)
    inputs: list[tuple[str, Array | str]] = []
    position = 0
    for index, tensor in enumerate(parsed.inputs):
        if index and not index % TENSORS_IN_A_TURN:
            await next_turn()
        label = rules.input_label(tensor.name, index)
        text, tensor.data = memoryview(tensor.data), _NO_DATA  # so that the body can be freed
        has_data = len(text) > 0 and text != b"null"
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
            reserve = partial(reserve_decoded, context, max_request=limit)
            array = await json_tensors.decode(label, element, shape, text, stage, reserve)
            if len(text) > _TURN_AFTER_BYTES:
                await next_turn()
        elif position + size > len(binary):
            raise Cause.BAD_REQUEST.error(
                f"{label} has a binary_data_size of {size}, "
                f"but only {len(binary) - position} bytes are left in the body"
            )
        else:
            array = await read_raw(
                label, element, shape, memoryview(binary)[position : position + size], context, limit
            )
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


async def decode_bare(body: Buffer, model: ModelInfo, context: RequestContext, limit: int) -> tuple[str, Array]:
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
        return name, tensors.string_tensor(label, [abs(size) for size in shape], [await copy_in_turns(body)])
    free_size = len(body) // max(1, abs(math.prod(shape)) * element.dtype.itemsize)
    return name, await read_raw(
        label, element, [free_size if size == FREE else size for size in shape], body, context, limit
    )


async def encode(
    request: Request,
    head: bodies.InferResponse | bodies.TensorsResponse,
    response: Response,
    as_binary: Callable[[str], bool],
    open_protocol: bool,
    in_regions: Container[str] = (),
) -> Reply:
    """Fill `head` with the response's outputs. Binary ones follow it as views of the results' own memory."""
    blobs: list[Buffer | Array] = []  # with many strings still as their array
    long_data: list[tuple[str, Array]] = []
    context, blob_bytes, values_left = request.context, 0, json_tensors.VALUES_IN_A_PIECE
    head.parameters.update(rules.timing(response))
    for name, array in response.outputs.items():
        element = rules.output_type(name, array, open_protocol)
        head.outputs.append(output := bodies.Output(name, element.name, array.shape))
        has_long_strings = array.dtype.hasobject and context.reservation.size > LOOP_BYTES  # it counts the outputs
        if response.kept_as is not None:
            output.resident = response.kept_as[name]
            head.parameters["lease_seconds"] = response.lease_seconds
        elif name in in_regions:
            pass  # not even its parameters, on which perf_analyzer would fail
        elif as_binary(name):
            blobs.append(array if has_long_strings else tensors.to_raw(array))
            size = await _measure(_raw_strings(array)) if has_long_strings else len(blobs[-1])
            output.parameters, blob_bytes = bodies.BinarySize(size), blob_bytes + size
        else:
            json_tensors.require_json_form(label := f"output {name!r}", element)
            if has_long_strings or (values_left := values_left - array.size) < 0:
                output.data = msgspec.Raw(_GAP)
                long_data.append((label, array))
            else:
                output.data = msgspec.Raw(b"".join(json_tensors.encode(label, array)))
        if not len(head.outputs) % (8 * TENSORS_IN_A_TURN):
            await next_turn()
    json, encoding = msgspec.json.encode(head), compression.accepted_encoding(request)
    if len(json) > _PIECE_BYTES:
        context.reservation.grow(len(json), has_run=True)
    if long_data or (context.reservation.size > LOOP_BYTES and any(isinstance(blob, np.ndarray) for blob in blobs)):
        reply = await _streamed_reply(json, long_data, blobs, blob_bytes, encoding is not None, context)
    else:
        lines = _BINARY_HEADERS % len(json) if blobs else JSON + SUCCESS
        reply = Reply(200, lines, [json, *cast(list[Buffer], blobs)], len(json) + blob_bytes)
    return await compression.deflate(reply, encoding, context) if encoding else reply


async def _streamed_reply(
    json: bytes,
    long_data: list[tuple[str, Array]],
    blobs: list[Buffer | Array],
    blob_bytes: int,
    may_compress: bool,
    context: RequestContext,
) -> Reply:
    """A reply whose text, beyond what there is room to gather, is made only as the client reads it."""

    def text() -> Iterator[Buffer]:
        first, *others = json.split(_GAP)
        yield first
        for (label, array), after in zip(long_data, others, strict=True):
            yield from json_tensors.encode(label, array)
            yield after

    def binary() -> Iterator[Buffer]:
        for blob in blobs:
            yield from _raw_strings(blob) if isinstance(blob, np.ndarray) else [blob]

    async def rest() -> AsyncIterator[Buffer]:
        for pieces in (unmade, in_turns(binary())):
            async for piece in pieces:
                yield piece

    parts, is_whole = await gather(unmade := in_turns(text()), context.reservation)
    size: int | None = sum(map(len, parts))
    # The rest is made twice if the headers need its size, or if a string that JSON cannot carry must be found first.
    if not is_whole and (blobs or any(array.dtype.hasobject for _, array in long_data)):
        size = await _measure(text())
    elif not is_whole:
        limit = compression.LARGEST_COMPRESSED_REPLY
        if not may_compress or (size := await _measure(text(), limit)) > limit:
            size = None
    lines = _BINARY_HEADERS % size if blobs else JSON + SUCCESS
    return Reply(200, lines, parts, size and size + blob_bytes, None if is_whole and not blobs else rest())


def _raw_strings(array: Array) -> Iterator[Buffer]:
    for strings in json_tensors.batches(array):
        if len(strings) > 1:
            yield tensors.to_raw(strings)
        else:  # it may be long, so it is not copied
            yield from (len(strings[0]).to_bytes(_LENGTH_BYTES, "little"), strings[0])


async def in_turns(pieces: Iterable[Buffer]) -> AsyncIterator[Buffer]:
    """The same bytes with short pieces joined, and a turn of the event loop after each."""
    short: list[Buffer] = []
    size = 0
    for piece in pieces:
        if len(piece) >= _PIECE_BYTES:
            ready = [b"".join(short), piece]
        elif (size := size + len(piece)) >= _PIECE_BYTES:
            ready = [b"".join([*short, piece])]
        else:
            short.append(piece)
            continue
        short, size = [], 0
        for each in ready:
            yield each
        await next_turn()
    yield b"".join(short)


async def _measure(pieces: Iterable[Buffer], limit: float = math.inf) -> int:
    """Their size, or any size over the limit."""
    size = 0
    async for piece in in_turns(pieces):
        if (size := size + len(piece)) > limit:
            break
    return size
