"""Decodes the tensors of gRPC requests. A large one is copied once, from the message into shared memory."""

from collections.abc import Sequence

from tensorpier.protocol import accelerator_pb, inference_pb
from tensorpier.protocol.detached import Filler
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.decoding import TENSORS_IN_A_TURN, read_raw, reserve_decoded
from tensorpier_server.api.extensions import REGION
from tensorpier_server.api.grpc.message_fields import payload
from tensorpier_server.api.grpc.typed_contents import TypedContents
from tensorpier_server.api.staging import Stage
from tensorpier_server.engine.messages import Inputs
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES, SHARED_BYTES
from tensorpier_server.tenants.offloading import off_loop_if
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.turns import next_turn


async def decode_open(
    request: inference_pb.ModelInferRequest, context: RequestContext, stage: Stage, max_request: int
) -> list[tuple[str, Array]]:
    """The inputs of a request in the Open Inference Protocol, but for those in a shared-memory region."""
    raw, payloads = request.raw_input_contents, context.payloads
    inline = [tensor for tensor in request.inputs if REGION not in tensor.parameters]
    if raw and (len(raw) != len(inline) or any(tensor.contents.ListFields() for tensor in inline)):
        raise _mixed_contents(len(inline), len(raw))
    contents = await _stage_all(raw[:], context, stage)
    inputs, typed = [], []
    for position, tensor in enumerate(inline):
        name, shape = tensor.name, tensor.shape[:]
        label = rules.input_label(name, position)
        element = rules.input_type(label, tensor.datatype, open_protocol=True)
        if raw:
            inputs.append((name, await read_raw(label, element, shape, contents[position], context, max_request)))
        else:
            typed.append((name, values := TypedContents(label, element, shape, tensor.contents, payloads)))
            reserve_decoded(context, await values.check(), max_request)
        if position and not position % TENSORS_IN_A_TURN:
            await next_turn()
    for name, values in typed:
        inputs.append((name, await values.decode(stage)))
        if not len(inputs) % TENSORS_IN_A_TURN:
            await next_turn()
    if typed and payloads:  # the message is freed with its last view
        context.reservation.shrink(sum(map(len, payloads)))
    return inputs


async def decode(
    given: Sequence[accelerator_pb.Tensor], context: RequestContext, stage: Stage, max_request: int
) -> Inputs:
    """The inputs of a request to `tensorpier.v1`."""
    rules.limit_tensors(given)
    contents = await _stage_all([tensor.data for tensor in given], context, stage)
    inputs: list[tuple[str, Array | str]] = []
    for position, tensor in enumerate(given):
        label = rules.input_label(tensor.name, position)
        if tensor.resident:
            rules.only_resident(label, bool(contents[position]))
            inputs.append((tensor.name, tensor.resident))
            continue
        element = rules.input_type(label, tensor.datatype, open_protocol=False)
        array = await read_raw(label, element, tensor.shape[:], contents[position], context, max_request)
        inputs.append((tensor.name, array))
        if position and not position % TENSORS_IN_A_TURN:
            await next_turn()
    return inputs


async def _stage_all(values: list[bytes], context: RequestContext, stage: Stage) -> list[Buffer]:
    """The bytes for which these fields stand, with the large ones copied to staged memory."""
    payloads, context.payloads = context.payloads, None
    contents: list[Buffer] = []
    sources, rooms = [], []
    for value in values:
        if len(data := payload(value, payloads)) < SHARED_BYTES:
            contents.append(bytes(data))
        else:
            sources.append(data)
            rooms.append(stage(len(data)).data)
            contents.append(rooms[-1])
    if rooms:
        filler = Filler(rooms)
        await off_loop_if(filler.missing >= COPIED_ON_LOOP_BYTES, context.caller, filler.add, *sources)
    return contents


def _mixed_contents(inputs: int, raw_entries: int) -> OdlaError:
    return Cause.BAD_REQUEST.error(
        f"{inputs} inputs outside shared memory came with {raw_entries} raw_input_contents; "
        "give one raw entry for each, or contents in each, but not both"
    )
