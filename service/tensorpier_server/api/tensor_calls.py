"""The calls of `tensorpier.v1` that carry tensors, whether they come alone, in a pipeline, in chunks or locally."""

from collections.abc import Sequence
from typing import TypeAlias

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import OpCall
from tensorpier_server.api import rules
from tensorpier_server.api.deferred_responses import DeferredResponses
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import text_of
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import Inputs, ModelRequest, Response
from tensorpier_server.registry.ops.calls import op_call
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.tenants.request_context import RequestContext

Request: TypeAlias = pb.InferRequest | pb.OpRequest | pb.PutTensorsRequest | pb.ById | pb.CollectRequest

# A smaller result would not count as in flight, and so nothing would bound how many are held.
_SMALLEST_HELD_BYTES = 256 * 1024


def request_in(call: pb.TensorCall, context: RequestContext) -> Request:
    if (kind := call.WhichOneof("call")) is None:
        raise Cause.BAD_REQUEST.error("the call is none of infer, run_op, put, read and collect")
    context.model, context.op = call.infer.model_name, call.run_op.op
    request: Request = getattr(call, kind)
    return request


def inputs_of(request: Request) -> Sequence[pb.Tensor]:
    return getattr(request, "inputs", ())


class TensorCalls:
    """Runs these calls on the engine. All transports share one, as a response may be collected over another."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._deferred = DeferredResponses(engine)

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
        if isinstance(request, pb.CollectRequest):
            return self._deferred.collect(request.held_as, context.reservation)
        return await self.engine.read(request.id, context)

    async def run_inline(self, request: Request, context: RequestContext) -> pb.TensorsResponse:
        """For a call whose tensors are inside its message, as are those of its response."""
        response = await self.run(request, await tensor_codec.decode(inputs_of(request), context.caller), context)
        limit = getattr(request, "reply_limit", 0)
        if (
            limit
            and response.kept_as is None
            and (size := size_of(response.outputs)) > max(limit, _SMALLEST_HELD_BYTES)
        ):
            return pb.TensorsResponse(held_as=self._deferred.hold(response, size, context.reservation))
        message = await tensor_codec.encode(response, context.caller)
        message.stackable = response.stackable
        return message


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
