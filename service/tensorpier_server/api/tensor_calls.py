"""The calls of `tensorpier.v1` that carry tensors, whether they come alone, in a pipeline, in chunks or locally."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import TypeAlias

import msgspec

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.parameters import ParameterValue
from tensorpier_server.api import extras, rules
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import text_of
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Inputs, ModelRequest, Response
from tensorpier_server.registry.ops.calls import op_call
from tensorpier_server.tenants.request_context import RequestContext

Request: TypeAlias = pb.InferRequest | pb.OpRequest | pb.PutTensorsRequest | pb.ById

LONGEST_TIMEOUT_SECONDS = 1e9


def request_in(call: pb.TensorCall, context: RequestContext) -> Request:
    if (kind := call.WhichOneof("call")) is None:
        raise Cause.BAD_REQUEST.error("the call is none of infer, run_op, put and read")
    if 0 < call.timeout_seconds < LONGEST_TIMEOUT_SECONDS:
        rules.set_timeout(context, call.timeout_seconds)
    context.model, context.op = call.infer.model_name, call.run_op.op
    request: Request = getattr(call, kind)
    return request


def inputs_of(request: Request) -> Sequence[pb.Tensor]:
    return getattr(request, "inputs", ())


class TensorCalls:
    """Runs these calls on the engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    async def run(self, request: Request, inputs: Inputs, context: RequestContext) -> Response:
        if isinstance(request, pb.InferRequest):
            return await self.engine.infer(model_request(request, inputs, context), context)
        if isinstance(request, pb.OpRequest):
            _set_parameters(context, request)
            return await self.engine.run_op(op_call_in(request), inputs, context)
        if isinstance(request, pb.PutTensorsRequest):
            context.keep = rules.residency(request.keep)
            return await self.engine.put(inputs, context)
        return await self.engine.read(request.id, context)

    async def run_inline(self, request: Request, context: RequestContext) -> Response:
        """Run a call whose tensors are inside its message."""
        return await self.run(request, await self.decode(request, context), context)

    def decode(self, request: Request, context: RequestContext) -> Awaitable[Inputs]:
        stage = partial(self.engine.allocate, to_keep=isinstance(request, pb.PutTensorsRequest))
        return tensor_codec.decode(inputs_of(request), context, stage, self.engine.max_request)


def model_request(request: pb.InferRequest, inputs: Inputs, context: RequestContext) -> ModelRequest:
    """It also puts the request's parameters into its context."""
    rules.limit_tensors(request.outputs)
    _set_parameters(context, request)
    if text := request.parameters_json:
        context.extras = extras.extras_in(_parameters_in(text))
    if stacked := request.stacked:
        rules.set_stacked(context, stacked)
    if request_id := request.id:
        context.extras = extras.with_id(context.extras, request_id)
    return ModelRequest(request.model_name, request.model_version, inputs, request.outputs[:])


def _parameters_in(text: str) -> dict[str, ParameterValue]:
    extras.require_small(len(text))
    try:
        return extras.decode_parameters(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
    except (msgspec.DecodeError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"parameters_json is not a JSON object: {failure}") from None


def failure_of(error: OdlaError, context: RequestContext) -> pb.Failure:
    return pb.Failure(
        error=text_of(error),
        odla_status=error.status.wire_name,
        infini_status=error.infini_status.wire_name,
        http_code=error.cause.http_code,
        request_id=context.id,
        retry_after_ms=rules.retry_after_ms(error),
    )


def op_call_in(request: pb.OpRequest) -> OpCall:
    struct = request.param_struct if request.HasField("param_struct") else None
    return op_call(request.op, request.params_json.encode(), struct)


def _set_parameters(context: RequestContext, request: pb.InferRequest | pb.OpRequest) -> None:
    context.priority = request.priority
    if request.keep:
        context.keep = rules.residency(request.keep)
