"""Triton's generate extension: a request whose JSON fields are a model's inputs, and replies with its outputs."""

import math
import re
from collections.abc import AsyncGenerator, Iterator, Mapping
from functools import partial

import msgspec
from msgspec import Raw

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.parameters import is_reserved
from tensorpier.protocol.tensors import Array, Buffer
from tensorpier.protocol.text import Task
from tensorpier_server.api import rules
from tensorpier_server.api.decoding import reserve_decoded
from tensorpier_server.api.http import bodies, generate_text, json_tensors, json_text, tensor_codec
from tensorpier_server.api.http.exchange import JSON, SUCCESS, Reply, Request
from tensorpier_server.api.http.parameters import set_model_parameters
from tensorpier_server.api.http.running_replies import Item, event_stream
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import ModelInfo, ModelRequest, Response
from tensorpier_server.spec.signature import FREE, TensorSpec
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.turns import next_turn

_SHORT_BYTES = 256
_NOT_AN_INTEGER = re.compile(rb'["tf.eENI]')
_ELEMENTS = {b'"': ElementType.BYTES, b"t": ElementType.BOOL, b"f": ElementType.BOOL}


async def generate(engine: Engine, name: str, version: str, request: Request) -> Reply:
    context, only = request.context, None
    decoded, request_id = await _decode(engine, name, version, request, can_stream=False)
    with engine.stream(decoded, context) as responses:
        async for response in responses:
            if _is_only_the_end(response):
                break
            if only is not None:
                raise _not_one(name, "several")
            only = await _encode(response, request_id, context)
    if only is None:
        raise _not_one(name, "none")
    return Reply(200, JSON + SUCCESS, only, sum(map(len, only)))


async def generate_stream(engine: Engine, name: str, version: str, request: Request) -> Reply:
    context = request.context
    decoded, request_id = await _decode(engine, name, version, request, can_stream=True)

    async def events() -> AsyncGenerator[Item, None]:
        with engine.stream(decoded, context) as responses:
            async for response in responses:
                if not _is_only_the_end(response):
                    yield (text := await _encode(response, request_id, context))
                    context.reservation.shrink(sum(map(len, text)))

    return await event_stream(request, events())


def _is_only_the_end(response: Response) -> bool:
    return response.final and not response.outputs and response.model is not None and response.model.decoupled


def _not_one(name: str, count: str) -> Exception:
    return Cause.BAD_REQUEST.error(
        f"generate expects exactly one response, but model {name!r} sent {count}; use generate_stream"
    )


async def _decode(
    engine: Engine, name: str, version: str, request: Request, can_stream: bool
) -> tuple[ModelRequest, str | int | None]:
    """The request and its id. A field is an input if the model has one of that name, and otherwise a parameter."""
    context = request.context
    model = await engine.describe(context.caller.tenant, name, version)
    given, others = await bodies.parse_fields(request.body, partial(_is_input, model))
    text_fields = generate_text.take_fields(others) if model.task is Task.GENERATION else None
    body = _infer_request(others)
    if set_model_parameters(context, body).keep:
        raise Cause.BAD_REQUEST.error("generate cannot keep its outputs; use infer")
    inputs = []
    for key, text in given.items():
        if bytes(text[:_SHORT_BYTES]).strip() != b"null":
            spec = model.signature.inputs.get(key) or TensorSpec(key, await _element_of(text), None)
            inputs.append((key, await _tensor(engine, spec, text, context)))
            await next_turn()
    if text_fields is not None:
        return ModelRequest(name, version, *generate_text.tensors(inputs, text_fields, can_stream)), body.id
    return ModelRequest(name, version, inputs, ()), body.id


def _is_input(model: ModelInfo, path: json_text.Path) -> bool:
    """A model that takes any inputs gets every field at the top that means nothing to the server."""
    signature, (*outer, name) = model.signature, path
    if model.task is Task.GENERATION and name in generate_text.JSON_INPUTS:
        return False
    if name in signature.inputs:
        return outer in ([], ["parameters"])
    return signature.any_inputs and not outer and name not in (None, "id", "parameters") and not is_reserved(name or "")


async def _element_of(text: memoryview) -> ElementType:
    """The type of an input that the model does not declare."""
    for _, _, mask in json_text.pieces(text):
        if (mark := _NOT_AN_INTEGER.search(mask)) is not None:
            return _ELEMENTS.get(mark[0], ElementType.FP32)
        await next_turn()
    return ElementType.INT64


def _infer_request(texts: dict[str, Raw]) -> bodies.InferRequest:
    """The id and the parameters among these fields, as `infer` would have them."""
    request_id = texts.pop("id", None)
    known = {key: texts.pop(key) for key in list(texts) if is_reserved(key)}
    body = bodies.decode(
        msgspec.json.encode({"inputs": [], "id": request_id, "parameters": known}), bodies.InferRequest
    )
    assert body.parameters is not None
    body.parameters = bodies.with_custom(body.parameters, texts)
    return body


async def _tensor(engine: Engine, spec: TensorSpec, text: memoryview, context: RequestContext) -> Array:
    label = rules.input_label(spec.name, 0)
    shape = _shape_for(label, spec, await json_tensors.nesting_of(text))
    reserve = partial(reserve_decoded, context, max_request=engine.max_request)
    return await json_tensors.decode(label, spec.element, shape, text, partial(engine.allocate, to_keep=False), reserve)


def _shape_for(label: str, spec: TensorSpec, nesting: json_tensors.Nesting) -> list[int]:
    """Nested lists have their own shape. Other values fill the input's last free dimension, and the others are 1."""
    dims, count = spec.dims(), nesting.total
    if count and len(given := nesting.dims) > 1 and math.prod(given) == count:
        if spec.shape is None:
            return given
        if len(given) <= len(dims):
            return [1] * (len(dims) - len(given)) + given
    fixed, shape = abs(math.prod(dims)), [abs(size) for size in dims]
    if FREE in dims and fixed:
        shape[len(dims) - 1 - dims[::-1].index(FREE)] = count // fixed
    if math.prod(shape) != count:
        raise Cause.BAD_SHAPE.error(f"{label} has {count} values, which cannot fill its shape {dims} (-1 is any size)")
    return shape


async def _encode(response: Response, request_id: str | int | None, context: RequestContext) -> list[Buffer]:
    """A response's JSON, whose bytes are reserved. An output of one value is that value, and any other a flat list."""
    assert response.model is not None
    head: dict[str, object] = {} if request_id is None else {"id": request_id}
    head |= {"model_name": response.model.name, "model_version": response.model.version}
    parts: list[Buffer] = []
    async for piece in tensor_codec.in_turns(_json_pieces(head, response.outputs)):
        context.reservation.grow(len(piece), has_run=True)
        parts.append(piece)
    return parts


def _json_pieces(head: Mapping[str, object], outputs: Tensors) -> Iterator[bytes]:
    start = msgspec.json.encode({key: value for key, value in head.items() if key not in outputs})[:-1]
    yield start
    for position, (name, array) in enumerate(outputs.items()):
        rules.output_type(name, array, open_protocol=True)
        yield b"%b%b:" % (b"," if position or start != b"{" else b"", msgspec.json.encode(name))
        yield from json_tensors.encode(f"output {name!r}", array, as_list=array.size != 1)
    yield b"}"
