"""The routes that carry tensors. They bypass FastAPI, whose cost would dominate a small request."""

import re
from collections.abc import Awaitable, Callable, Container
from typing import TypeVar

import msgspec
from msgspec.structs import asdict

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api import rules
from tensorpier_server.api.extensions import Extensions
from tensorpier_server.api.http import bodies, compression, tensor_codec
from tensorpier_server.api.http.exchange import JSON, SUCCESS, Reply, Request
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.engine.core import Core
from tensorpier_server.engine.running import Call, Response
from tensorpier_server.executor.pinned_inputs import Inputs
from tensorpier_server.registry.ops.calls import op_call

_Body = TypeVar("_Body", bodies.InferRequest, bodies.RunOpRequest, bodies.PutRequest, bodies.CreateRequest)

ROUTE = re.compile(
    r"/v(?P<api>[12])/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]*))?/infer|/v1/ops/(?P<op>[^/]+)/run"
    r"|/v1/tensors(?:/(?P<tensor>[^/]+)/read)?|(?P<create>/v1/computations)(?:/(?P<computation>[^/]+)/run)?"
)
_STRINGS = re.compile(rb'"(BYTES|ODLA_STRING)"', re.IGNORECASE)
_NO_PARAMETERS = bodies.Parameters()


def answer(core: Core, route: re.Match[str], request: Request) -> Awaitable[Reply]:
    api, model, version, op, tensor, create, computation = route.groups("")
    if model:
        return _infer(core, model, version, request, open_protocol=api == "2")
    if computation:
        return _run_computation(core, computation, request)
    if create:
        return _create_computation(core, request)
    return _run_op(core, op, request) if op else _read(core, tensor, request) if tensor else _put(core, request)


async def _infer(core: Core, name: str, version: str, request: Request, open_protocol: bool) -> Reply:
    if request.headers.get(tensor_codec.JSON_LENGTH) == b"0":
        body = bodies.InferRequest([], parameters=bodies.Parameters(binary_data_output=True))
        described = await core.describe(request.reservation.caller.tenant, name, version)
        inputs: Inputs = [tensor_codec.decode_bare(request.body, described)]
    else:
        body, inputs = await _decode(request, bodies.InferRequest, open_protocol)
    parameters = body.parameters or _NO_PARAMETERS
    if body.outputs:
        rules.limit_tensors(body.outputs)
    call = _call(request, parameters)
    extended = len(inputs) < len(body.inputs)
    binary: dict[str, bool] = {}
    for output in body.outputs or ():
        binary[output.name] = parameters.binary_data_output
        if (asked := output.parameters) is not None:
            if asked.classification or asked.shared_memory_region is not None or asked.shared_memory_byte_size:
                extended = True
            if asked.binary_data is not None:
                binary[output.name] = asked.binary_data

    def as_binary(name: str) -> bool:
        # The members of a sequence are NAME.0, NAME.1 and so on.
        return binary.get(name if name in binary else name.rpartition(".")[0], parameters.binary_data_output)

    in_regions: Container[str] = ()
    if extended:
        extensions = _extensions(core, body, call, open_protocol)
        model, answer = await extensions.infer(name, version, inputs, list(binary))
        in_regions = extensions.in_regions
        binary |= dict.fromkeys(extensions.in_regions, True)  # so that none is taken for long JSON
    else:
        model, answer = await core.running.infer(name, version, inputs, list(binary), call)
    response = bodies.InferResponse(model_name=model.name, model_version=model.version, id=body.id, outputs=[])
    return await _encode(request, response, answer, as_binary, open_protocol, in_regions)


def _extensions(core: Core, body: bodies.InferRequest, call: Call, open_protocol: bool) -> Extensions:
    extensions = Extensions(core, call)
    for position, tensor in enumerate(body.inputs):
        if tensor.parameters is not None and tensor.parameters.shared_memory_region is not None:
            label = rules.input_label(tensor.name, position)
            element, shape = tensor_codec.type_and_shape(label, tensor, open_protocol)
            extensions.add_input(tensor.name, label, element, shape, asdict(tensor.parameters))
    for output in body.outputs or ():
        if (asked := output.parameters) is not None:
            if asked.binary_data and asked.shared_memory_region is not None:
                raise Cause.BAD_REQUEST.error(
                    f"output {quoted(output.name)} cannot have both binary_data and shared memory"
                )
            extensions.add_output(output.name, asdict(asked))
    return extensions


async def _run_op(core: Core, name: str, request: Request) -> Reply:
    body, inputs = await _decode(request, bodies.RunOpRequest, open_protocol=False)
    parameters = body.parameters or _NO_PARAMETERS
    asked = op_call(name, bytes(body.params), body.param_struct)
    answer = await core.running.run_op(asked, inputs, _call(request, parameters))
    return await _encode_tensors(request, answer, parameters)


async def _create_computation(core: Core, request: Request) -> Reply:
    body, constants = await _decode(request, bodies.CreateRequest, open_protocol=False)
    created = await core.computations.create(request.reservation.caller, bytes(body.computation), constants)
    return Reply(200, JSON + SUCCESS, [msgspec.json.encode(created)])


def _run_computation(core: Core, computation_id: str, request: Request) -> Awaitable[Reply]:
    core.computations.entry(request.reservation.caller.tenant, computation_id)  # or it could name a model
    return _infer(core, computation_id, "", request, open_protocol=False)


async def _put(core: Core, request: Request) -> Reply:
    body, inputs = await _decode(request, bodies.PutRequest, open_protocol=False)
    parameters = body.parameters or _NO_PARAMETERS
    answer = await core.running.put(inputs, request.reservation, _call(request, parameters).keep)
    return await _encode_tensors(request, answer, parameters)


async def _read(core: Core, tensor_id: str, request: Request) -> Reply:
    parameters = bodies.parse(request.body.strip() or b"{}", bodies.ReadRequest).parameters or _NO_PARAMETERS
    rules.refuse_sequences(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end)
    return await _encode_tensors(request, await core.running.read(tensor_id, request.reservation), parameters)


def _decode(request: Request, kind: type[_Body], open_protocol: bool) -> Awaitable[tuple[_Body, Inputs]]:
    body, length = request.body, tensor_codec.json_length(request)
    heavy = len(body) > LOOP_BYTES and (length > LOOP_BYTES or bool(_STRINGS.search(body, 0, length)))
    return off_loop_if(heavy, request.reservation.caller, tensor_codec.decode, body, length, kind, open_protocol)


def _encode_tensors(request: Request, answer: Response, parameters: bodies.Parameters) -> Awaitable[Reply]:
    response = bodies.TensorsResponse([])
    return _encode(request, response, answer, lambda _: parameters.binary_data_output, open_protocol=False)


async def _encode(
    request: Request,
    response: bodies.InferResponse | bodies.TensorsResponse,
    answer: Response,
    as_binary: Callable[[str], bool],
    open_protocol: bool,
    in_regions: Container[str] = (),
) -> Reply:
    caller, arguments = request.reservation.caller, (response, answer, as_binary, open_protocol, in_regions)
    # The claim counts the outputs too.
    if (
        request.reservation.size > LOOP_BYTES
        and answer.kept_as is None
        and tensor_codec.is_heavy(answer.outputs, as_binary)
    ):
        reply = await off_loop_if(True, caller, tensor_codec.encode, *arguments)
    else:
        reply = tensor_codec.encode(*arguments)
    accepted = request.headers.get(b"accept-encoding")
    return await compression.deflate_if_accepted(reply, accepted, caller) if accepted else reply


def _call(request: Request, parameters: bodies.Parameters) -> Call:
    rules.refuse_sequences(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end)
    urgency = rules.urgency(parameters.timeout or 0, parameters.priority or 0)
    return Call(request.reservation, urgency, rules.residency(parameters.keep) if parameters.keep else None)
