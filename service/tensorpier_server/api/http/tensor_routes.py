"""The routes that carry tensors. They bypass FastAPI, whose cost would dominate a small request."""

import re
from collections.abc import Awaitable, Container
from functools import partial
from typing import TypeVar

from msgspec.structs import asdict

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api import rules
from tensorpier_server.api.extensions import Extensions
from tensorpier_server.api.http import bodies, frames, generate, tensor_codec
from tensorpier_server.api.http.exchange import Reply, Request, json_reply
from tensorpier_server.api.http.layouts import LayoutCache
from tensorpier_server.api.http.parameters import (
    NO_PARAMETERS,
    require_no_sequence,
    set_model_parameters,
    set_parameters,
)
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.staging import on_heap
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Inputs, ModelRequest, Response
from tensorpier_server.registry.ops.calls import op_call

_Body = TypeVar("_Body", bodies.InferRequest, bodies.RunOpRequest, bodies.PutRequest, bodies.CreateRequest)

ROUTE = re.compile(
    r"/v(?:1|(?P<open>2))/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]*))?"
    r"/(?P<action>infer|(?(open)generate(?:_stream)?|stream))|/v1/ops/(?P<op>[^/]+)/run"
    r"|/v1/tensors(?:/(?P<tensor>[^/]+)/read)?|(?P<create>/v1/computations)(?:/(?P<computation>[^/]+)/run)?"
)
PUT = "/v1/tensors"
_STRINGS = re.compile(rb'"(BYTES|ODLA_STRING)"', re.IGNORECASE)


class TensorRoutes:
    """Decodes a request that matches `ROUTE`, runs it on the engine, and encodes the response."""

    def __init__(self, engine: Engine, regions: Regions) -> None:
        self._engine = engine
        self._regions = regions
        self._layouts = LayoutCache()
        self._stage = {to_keep: partial(engine.allocate, to_keep=to_keep) for to_keep in (False, True)}

    def respond(self, request: Request) -> Awaitable[Reply]:
        route = request.head.tensor_route
        assert route is not None
        is_open, model, version, action, op, tensor, create, computation = route.groups("")
        if action == "infer":
            return self._infer(model, version, request, open_protocol=bool(is_open))
        if action == "stream":
            return self._stream(model, version, request)
        if action:
            respond = generate.generate if action == "generate" else generate.generate_stream
            return respond(self._engine, model, version, request)
        if computation:
            return self._run_computation(computation, request)
        if create:
            return self._create_computation(request)
        return self._run_op(op, request) if op else self._read(tensor, request) if tensor else self._put(request)

    async def _infer(self, name: str, version: str, request: Request, open_protocol: bool) -> Reply:
        context, (text, data) = request.context, tensor_codec.split(request)
        tenant = context.caller.tenant
        if known := self._layouts.decode(tenant, open_protocol, text, data):
            body, inputs = known
        elif request.head.headers.get(tensor_codec.JSON_LENGTH) == b"0":
            body = bodies.InferRequest([], parameters=bodies.Parameters(binary_data_output=True))
            described = await self._engine.describe(tenant, name, version)
            inputs = [await tensor_codec.decode_bare(data, described, context, self._engine.max_request)]
        else:
            body, inputs = await self._decode(request, bodies.InferRequest, open_protocol)
            if data:
                self._layouts.learn(tenant, open_protocol, text, body, inputs)
        del text, data
        if body.outputs:
            rules.limit_tensors(body.outputs)
        parameters = set_model_parameters(context, body)
        extended = len(inputs) < len(body.inputs)
        binary: dict[str, bool] = {}
        for output in body.outputs or ():
            binary[output.name] = parameters.binary_data_output
            if (options := output.parameters) is not None:
                extended = extended or _is_extended(options)
                if options.binary_data is not None:
                    binary[output.name] = options.binary_data

        def as_binary(name: str) -> bool:
            # The members of a sequence are NAME.0, NAME.1 and so on.
            return binary.get(name if name in binary else name.rpartition(".")[0], parameters.binary_data_output)

        decoded = ModelRequest(name, version, inputs, list(binary))
        in_regions: Container[str] = ()
        if extended:
            _add_extensions(extensions := Extensions(self._engine, self._regions, context), body, open_protocol)
            decoded.inputs = await extensions.with_region_inputs(inputs)
            response = await extensions.finish(await self._engine.infer(decoded, context))
            in_regions = extensions.in_regions
            binary |= dict.fromkeys(extensions.in_regions, True)  # so that none is taken for long JSON
        else:
            response = await self._engine.infer(decoded, context)
        model = response.model
        assert model is not None
        head = bodies.InferResponse(model_name=model.name, model_version=model.version, id=body.id, outputs=[])
        if response.stackable > 1 and not open_protocol:
            head.parameters["stackable"] = response.stackable
        return await tensor_codec.encode(request, head, response, as_binary, open_protocol, in_regions)

    async def _stream(self, name: str, version: str, request: Request) -> Reply:
        body, inputs = await self._decode(request, bodies.InferRequest, open_protocol=False)
        rules.limit_tensors(outputs := body.outputs or ())
        set_model_parameters(request.context, body)
        is_extended = len(inputs) < len(body.inputs) or any(_is_extended(output.parameters) for output in outputs)
        if is_extended or request.context.keep is not None:
            raise Cause.BAD_REQUEST.error("a stream takes neither keep, classification nor shared memory")
        decoded = ModelRequest(name, version, inputs, [output.name for output in outputs])
        return await frames.stream_frames(self._engine, decoded, request)

    async def _run_computation(self, name: str, request: Request) -> Reply:
        await self._engine.require_computation(request.context.caller.tenant, name)  # or it could name a model
        return await self._infer(name, "", request, open_protocol=False)

    async def _run_op(self, name: str, request: Request) -> Reply:
        body, inputs = await self._decode(request, bodies.RunOpRequest, open_protocol=False)
        call = op_call(name, bytes(body.params), body.param_struct)
        parameters = set_parameters(request.context, body.parameters)
        return await _encode_tensors(request, await self._engine.run_op(call, inputs, request.context), parameters)

    async def _create_computation(self, request: Request) -> Reply:
        body, constants = await self._decode(request, bodies.CreateRequest, open_protocol=False)
        created = await self._engine.create_computation(bytes(body.computation), constants, request.context)
        return json_reply(created)

    async def _put(self, request: Request) -> Reply:
        body, inputs = await self._decode(request, bodies.PutRequest, open_protocol=False)
        parameters = set_parameters(request.context, body.parameters)
        return await _encode_tensors(request, await self._engine.put(inputs, request.context), parameters)

    async def _read(self, tensor_id: str, request: Request) -> Reply:
        parameters = (await bodies.parse_optional(request.body, bodies.ReadRequest)).parameters or NO_PARAMETERS
        require_no_sequence(parameters)
        return await _encode_tensors(request, await self._engine.read(tensor_id, request.context), parameters)

    async def _decode(self, request: Request, kind: type[_Body], open_protocol: bool) -> tuple[_Body, Inputs]:
        (text, binary), context = tensor_codec.split(request), request.context
        stage = on_heap if kind is bodies.CreateRequest else self._stage[kind is bodies.PutRequest]
        decoded = await tensor_codec.decode(text, binary, kind, open_protocol, stage, context, self._engine.max_request)
        if not binary:
            request.release_long_body()
        return decoded


def _is_extended(options: bodies.OutputParameters | None) -> bool:
    return options is not None and bool(
        options.classification or options.shared_memory_region is not None or options.shared_memory_byte_size
    )


def _add_extensions(extensions: Extensions, body: bodies.InferRequest, open_protocol: bool) -> None:
    for position, tensor in enumerate(body.inputs):
        if tensor.parameters is not None and tensor.parameters.shared_memory_region is not None:
            label = rules.input_label(tensor.name, position)
            element, shape = tensor_codec.type_and_shape(label, tensor, open_protocol)
            extensions.add_input(tensor.name, label, element, shape, asdict(tensor.parameters))
    for output in body.outputs or ():
        if (options := output.parameters) is not None:
            if options.binary_data and options.shared_memory_region is not None:
                raise Cause.BAD_REQUEST.error(
                    f"output {quoted(output.name)} cannot have both binary_data and shared memory"
                )
            extensions.add_output(output.name, asdict(options))


def _encode_tensors(request: Request, response: Response, parameters: bodies.Parameters) -> Awaitable[Reply]:
    return tensor_codec.encode(
        request, bodies.TensorsResponse([]), response, lambda _: parameters.binary_data_output, open_protocol=False
    )
