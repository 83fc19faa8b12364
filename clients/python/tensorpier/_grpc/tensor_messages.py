"""Calls with tensors, and their replies, as protobuf messages. The local socket carries the same ones."""

import json
from collections.abc import Iterable
from typing import Any

from tensorpier._arriving import ArrivingOutputs
from tensorpier._calls import kept_output, read_output, reported_error
from tensorpier._results import Outputs
from tensorpier._work import Input, Work
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol import tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import OpCall

ACCELERATOR = "/tensorpier.v1.Accelerator/"


def inline_call(work: Work) -> tuple[pb.TensorCall, Any]:
    """The call with its tensors inside it, and the request that it wraps."""
    call, request = _without_inputs(work)
    if work.inputs:
        add_tensors(request.inputs, work.inputs)
    return call, request


def detached_call(work: Work) -> tuple[pb.TensorCall, list[memoryview]]:
    """The call with only its tensors' sizes, and their bytes."""
    (call, request), parts = _without_inputs(work), []
    for name, given in work.inputs:
        if isinstance(given, str):
            request.inputs.add(name=name, resident=given)
        else:
            parts.append(raw := tensors.to_raw(given))
            request.inputs.add(name=name, datatype=ElementType.of(given.dtype).name, shape=given.shape, size=len(raw))
    return call, parts


def add_tensors(field: Any, inputs: Iterable[tuple[str, Input]]) -> None:
    size = 0
    for name, given in inputs:
        if isinstance(given, str):
            field.add(name=name, resident=given)
            continue
        raw = tensors.to_raw(given)
        size += len(raw)
        if size > tensors.MAX_GRPC_TENSOR_BYTES:
            raise Cause.TOO_LARGE.error(
                f"the inputs are at least {size} bytes, over gRPC's limit of {tensors.MAX_GRPC_TENSOR_BYTES}; use HTTP"
            )
        field.add(name=name, datatype=ElementType.of(given.dtype).name, shape=given.shape, data=bytes(raw))


def op_fields(call: OpCall) -> dict[str, Any]:
    return {"op": call.op, "params_json": json.dumps(call.params), "param_struct": call.struct}


def read_tensors(reply: pb.TensorsResponse) -> Outputs[Any]:
    outputs = _timed(reply)
    for out in reply.outputs:
        if out.resident:
            outputs[out.name] = kept_output(out.resident, out.datatype, out.shape, reply.lease_seconds)
        else:
            outputs[out.name] = read_output(out.name, out.datatype, out.shape[:], out.data)
    return outputs


def error_in(failure: pb.Failure) -> OdlaError:
    return reported_error(
        failure.odla_status,
        failure.infini_status,
        failure.http_code,
        failure.error,
        failure.request_id,
        failure.retry_after_ms,
    )


def detached_outputs(reply: pb.TensorsResponse) -> ArrivingOutputs:
    """The outputs of a reply whose tensors' bytes follow it."""
    outputs = _timed(reply)
    for out in reply.outputs:
        if out.resident:
            outputs[out.name] = kept_output(out.resident, out.datatype, out.shape, reply.lease_seconds)
    announced = [(out.name, out.datatype, out.shape[:], out.size) for out in reply.outputs if not out.resident]
    return ArrivingOutputs(outputs, announced)


def _without_inputs(work: Work) -> tuple[pb.TensorCall, Any]:
    call = pb.TensorCall()
    request = getattr(call, work.kind)
    request.SetInParent()
    if work.kind == "infer":
        request.model_name, request.model_version = work.target, work.version
        request.outputs.extend(work.outputs)
        if work.stacked:
            request.stacked = work.stacked
        if work.parameters:
            request.parameters_json = json.dumps(work.parameters, ensure_ascii=False)
    elif work.kind == "run_op":
        request.MergeFrom(pb.OpRequest(**op_fields(work.op)))
    elif work.kind == "read":
        request.id = work.target
    if work.kind in ("infer", "run_op"):
        request.priority = work.priority
    if work.keep:
        request.keep = work.keep
    return call, request


def _timed(reply: pb.TensorsResponse) -> Outputs[Any]:
    outputs: Outputs[Any] = Outputs()
    outputs.queue_seconds, outputs.device_seconds = reply.queue_time_us / 1e6, reply.device_time_us / 1e6
    outputs.request_id, outputs._stackable = reply.request_id, reply.stackable
    return outputs
