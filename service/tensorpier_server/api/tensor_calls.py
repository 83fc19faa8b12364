"""The calls of `tensorpier.v1` that carry tensors, whether they come alone, in a pipeline, in chunks or locally."""

from collections.abc import Sequence
from typing import TypeAlias

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import OpCall
from tensorpier_server.api import rules
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import text_of
from tensorpier_server.common import tracing
from tensorpier_server.engine.core import Core
from tensorpier_server.engine.dispatching import Urgency
from tensorpier_server.engine.running import Call, Response
from tensorpier_server.executor.pinned_inputs import Inputs
from tensorpier_server.registry.ops.calls import op_call
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.tenants.in_flight import ByteReservation

Request: TypeAlias = pb.InferRequest | pb.OpRequest | pb.PutTensorsRequest | pb.ById | pb.CollectRequest

# A smaller result would not count as in flight, and so nothing would bound how many are held.
_SMALLEST_HELD_BYTES = 256 * 1024


def request_in(call: pb.TensorCall) -> Request:
    if (kind := call.WhichOneof("call")) is None:
        raise Cause.BAD_REQUEST.error("the call is none of infer, run_op, put, read and collect")
    tracing.name_target(call.infer.model_name if kind == "infer" else "", call.run_op.op if kind == "run_op" else "")
    request: Request = getattr(call, kind)
    return request


def inputs_of(request: Request) -> Sequence[pb.Tensor]:
    return getattr(request, "inputs", ())


async def run(core: Core, request: Request, inputs: Inputs, reservation: ByteReservation) -> Response:
    if isinstance(request, pb.InferRequest):
        rules.limit_tensors(request.outputs)
        name, version, call = request.model_name, request.model_version, _call(request, reservation)
        return (await core.running.infer(name, version, inputs, request.outputs[:], call))[1]
    if isinstance(request, pb.OpRequest):
        return await core.running.run_op(op_asked(request), inputs, _call(request, reservation))
    if isinstance(request, pb.PutTensorsRequest):
        return await core.running.put(inputs, reservation, rules.residency(request.keep))
    if isinstance(request, pb.CollectRequest):
        return core.held.collect(request.held_as, reservation)
    return await core.running.read(request.id, reservation)


async def answer_inline(core: Core, request: Request, reservation: ByteReservation) -> pb.TensorsResponse:
    """For a call with its tensors inside it."""
    answer = await run(core, request, await tensor_codec.decode(inputs_of(request), reservation.caller), reservation)
    limit = getattr(request, "reply_limit", 0)
    if limit and answer.kept_as is None and (size := size_of(answer.outputs)) > max(limit, _SMALLEST_HELD_BYTES):
        return pb.TensorsResponse(held_as=core.held.hold(answer, size, reservation))
    response = await tensor_codec.encode(answer, reservation.caller)
    response.stackable = answer.stackable
    return response


def failure_of(error: OdlaError) -> pb.Failure:
    return pb.Failure(
        error=text_of(error),
        odla_status=error.status.wire_name,
        infini_status=error.infini_status.wire_name,
        http_code=error.cause.http_code,
        request_id=tracing.current_id(),
    )


def op_asked(request: pb.OpRequest) -> OpCall:
    struct = request.param_struct if request.HasField("param_struct") else None
    return op_call(request.op, request.params_json.encode(), struct)


def _call(request: pb.InferRequest | pb.OpRequest, reservation: ByteReservation) -> Call:
    keep = rules.residency(request.keep) if request.keep else None
    return Call(reservation, Urgency(priority=request.priority), keep, getattr(request, "stacked", 0) or 1)
