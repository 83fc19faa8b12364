"""A call whose tensors' bytes come apart from its message, in chunks or in shared memory, and go back the same way."""

from typing import Any, NamedTuple

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol import tensors
from tensorpier.protocol.detached import Filler
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.api import rules, tensor_calls
from tensorpier_server.api.decoding import read_raw
from tensorpier_server.api.tensor_calls import TensorCalls
from tensorpier_server.engine.messages import Response
from tensorpier_server.tenants.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.tenants.request_context import RequestContext


class DetachedReply(NamedTuple):
    """A response's message, and the bytes of its outputs."""

    message: pb.TensorsResponse
    parts: list[memoryview]


class DetachedCall:
    """A call whose inputs are declared, and checked, before their bytes come.

    Nothing is allocated until `make_room`, and no value is read until `run`.
    """

    def __init__(self, calls: TensorCalls, call: pb.TensorCall, context: RequestContext) -> None:
        self._calls, self._context = calls, context
        self._request = tensor_calls.request_in(call, context)
        self._inputs = tensor_calls.inputs_of(self._request)
        rules.limit_tensors(self._inputs)
        self._labels = [rules.input_label(tensor.name, position) for position, tensor in enumerate(self._inputs)]
        self.size = sum(map(_declared_size, self._labels, self._inputs))
        self._rooms: list[Array] = []

    def make_room(self) -> Filler:
        """Large tensors land where a worker can read them, and where a put can leave them."""
        to_keep = isinstance(self._request, pb.PutTensorsRequest)
        self._rooms = [self._calls.engine.allocate(tensor.size, to_keep) for tensor in self._inputs]
        return Filler(room.data for room in self._rooms)

    async def run(self) -> DetachedReply:
        context = self._context
        given = [await self._read(*each) for each in zip(self._labels, self._inputs, self._rooms, strict=True)]
        self._rooms = []
        response = await self._calls.run(self._request, given, context)
        return await detach(response, context)

    async def _read(self, label: str, tensor: pb.Tensor, room: Array) -> tuple[str, Array | str]:
        if tensor.resident:
            return tensor.name, tensor.resident
        element = ElementType.named(tensor.datatype)
        # A view of the array itself can be traced to its region, and so is not copied for the worker.
        source: Any = room.data if element is ElementType.BYTES else room
        array = await read_raw(label, element, tensor.shape[:], source, self._context, self._calls.engine.max_request)
        return tensor.name, array


def _declared_size(label: str, tensor: pb.Tensor) -> int:
    if tensor.data:
        raise Cause.BAD_REQUEST.error(f"{label} has data in its message, where this call takes only its size")
    if tensor.resident:
        rules.only_resident(label, tensor.size > 0)
    elif (element := rules.input_type(label, tensor.datatype, open_protocol=False)) is ElementType.BYTES:
        tensors.string_count(label, tensor.shape[:])
    else:
        tensors.require_size(label, element, tensor.shape[:], tensor.size)
    return tensor.size


async def detach(response: Response, context: RequestContext) -> DetachedReply:
    heavy = any(array.dtype.hasobject or not array.flags.c_contiguous for array in response.outputs.values())
    is_slow = heavy and context.reservation.size > LOOP_BYTES
    return await off_loop_if(is_slow, context.caller, _detach, response, context.id)


def _detach(response: Response, request_id: str) -> DetachedReply:
    figures: dict[str, Any] = rules.timing(response)
    reply = DetachedReply(pb.TensorsResponse(request_id=request_id, **figures), [])
    for name, array in response.outputs.items():
        output = reply.message.outputs.add(name=name, datatype=ElementType.of(array.dtype).name, shape=array.shape)
        if response.kept_as is None:
            reply.parts.append(tensors.to_raw(array))
            output.size = len(reply.parts[-1])
        else:
            output.resident, reply.message.lease_seconds = response.kept_as[name], response.lease_seconds
    return reply
