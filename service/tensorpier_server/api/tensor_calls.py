"""The calls of `tensorpier.v1` that carry tensors, whether they come alone, in a pipeline, in chunks or locally."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import OpCall
from tensorpier_server.api import rules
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
            rules.limit_tensors(request.outputs)
            _set_parameters(context, request)
            context.stacked = request.stacked or 1
            name, version = request.model_name, request.model_version
            return await self.engine.infer(ModelRequest(name, version, inputs, request.outputs[:]), context)
        if isinstance(request, pb.OpRequest):
            _set_parameters(context, request)
            return await self.engine.run_op(op_call_in(request), inputs, context)
        if isinstance(request, pb.PutTensorsRequest):
            context.keep = rules.residency(request.keep)
            return await self.engine.put(inputs, context)
        return await self.engine.read(request.id, context)

    async def run_inline(self, request: Request, context: RequestContext) -> Response:
        """Run a call whose tensors are inside its message."""
        stage = partial(self.engine.allocate, to_keep=isinstance(request, pb.PutTensorsRequest))
        inputs = await tensor_codec.decode(inputs_of(request), context, stage, self.engine.max_request)
        return await self.run(request, inputs, context)


def failure_of(error: OdlaError, context: RequestContext) -> pb.Failure:
    return pb.Failure(
        error=text_of(error),
        odla_status=error.status.wire_name,
        infini_status=error.infini_status.wire_name,
        http_code=error.cause.http_code,
        request_id=context.id,
    )


def op_call_in(request: pb.OpRequest) -> OpCall:
    struct = request.param_struct if request.HasField("param_struct") else None
    return op_call(request.op, request.params_json.encode(), struct)


def _set_parameters(context: RequestContext, request: pb.InferRequest | pb.OpRequest) -> None:
    context.priority = request.priority
    if request.keep:
        context.keep = rules.residency(request.keep)
