"""The routes that carry tensors. They bypass FastAPI, whose cost would dominate a small request."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tensorpier.protocol.tensors import Array
from tensorpier_server.api import rules
from tensorpier_server.api.http import bodies, compression, tensor_codec
from tensorpier_server.api.http.exchange import Reply, Request
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.api.op_queries import parse_named_params
from tensorpier_server.core import Core
from tensorpier_server.targets import Tensors, Urgency

_Body = TypeVar("_Body", bodies.InferRequest, bodies.RunOpRequest)

ROUTE = re.compile(
    r"/v(?P<api>[12])/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]*))?/infer|/v1/ops/(?P<op>[^/]+)/run"
)
_STRINGS = re.compile(rb'"(BYTES|ODLA_STRING)"', re.IGNORECASE)
_NO_PARAMETERS = bodies.Parameters()


def answer(core: Core, route: re.Match[str], request: Request) -> Awaitable[Reply]:
    api, model, version, op = route.groups("")
    return _run_op(core, op, request) if op else _infer(core, model, version, request, open_protocol=api == "2")


async def _infer(core: Core, name: str, version: str, request: Request, open_protocol: bool) -> Reply:
    if request.headers.get(tensor_codec.JSON_LENGTH) == b"0":
        body = bodies.InferRequest([], parameters=bodies.Parameters(binary_data_output=True))
        inputs = [tensor_codec.decode_bare(request.body, core.repository.find(name, version))]
    else:
        body, inputs = await _decode(request, bodies.InferRequest, open_protocol)
    parameters = body.parameters or _NO_PARAMETERS
    rules.limit_tensors(body.outputs or ())
    binary: dict[str, bool] = {}
    for output in body.outputs or ():
        binary[output.name] = parameters.binary_data_output
        if (asked := output.parameters) is not None:
            rules.refuse_extensions("an output", asked.shared_memory_region, asked.classification)
            if asked.binary_data is not None:
                binary[output.name] = asked.binary_data

    def as_binary(name: str) -> bool:
        # The members of a sequence are NAME.0, NAME.1 and so on.
        return binary.get(name if name in binary else name.rpartition(".")[0], parameters.binary_data_output)

    model, outputs = await core.infer(name, version, inputs, list(binary), request.caller, _urgency(parameters))
    response = bodies.InferResponse(model_name=model.name, model_version=model.version, id=body.id, outputs=[])
    return await _encode(request, response, outputs, as_binary, open_protocol)


async def _run_op(core: Core, name: str, request: Request) -> Reply:
    body, inputs = await _decode(request, bodies.RunOpRequest, open_protocol=False)
    parameters = body.parameters or _NO_PARAMETERS
    arrays = [array for _, array in inputs]
    params = parse_named_params(bytes(body.params))
    outputs = await core.run_op(name, arrays, params, body.param_struct, request.caller, _urgency(parameters))
    response = bodies.RunOpResponse([])
    return await _encode(request, response, outputs, lambda _: parameters.binary_data_output, open_protocol=False)


def _decode(
    request: Request, kind: type[_Body], open_protocol: bool
) -> Awaitable[tuple[_Body, list[tuple[str, Array]]]]:
    body, length = request.body, tensor_codec.json_length(request)
    heavy = len(body) > LOOP_BYTES and (length > LOOP_BYTES or bool(_STRINGS.search(body, 0, length)))
    return off_loop_if(heavy, request.caller, tensor_codec.decode, body, length, kind, open_protocol)


async def _encode(
    request: Request,
    response: bodies.InferResponse | bodies.RunOpResponse,
    outputs: Tensors,
    as_binary: Callable[[str], bool],
    open_protocol: bool,
) -> Reply:
    heavy = tensor_codec.is_heavy(outputs, as_binary)
    reply = await off_loop_if(heavy, request.caller, tensor_codec.encode, response, outputs, as_binary, open_protocol)
    accepted = request.headers.get(b"accept-encoding")
    return await compression.deflate_if_accepted(reply, accepted, request.caller) if accepted else reply


def _urgency(parameters: bodies.Parameters) -> Urgency:
    rules.refuse_sequences(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end)
    return rules.urgency(parameters.timeout or 0, parameters.priority or 0)
