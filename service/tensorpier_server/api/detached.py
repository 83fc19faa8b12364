"""A call whose tensors' bytes come apart from its message, in chunks or in shared memory, and go back the same way."""

from typing import Any, NamedTuple

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol import tensors
from tensorpier.protocol.detached import Filler
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.api import rules, tensor_calls
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.engine.core import Core
from tensorpier_server.engine.running import Response
from tensorpier_server.tenants.in_flight import ByteReservation

# These have their values checked as they are read.
_CHECKED = (ElementType.BYTES, ElementType.BOOL)


class DetachedReply(NamedTuple):
    message: pb.TensorsResponse
    parts: list[memoryview]


class DetachedCall:
    """Checks what a call declares. Nothing is allocated until `make_room`, and no value is read until `run`."""

    def __init__(self, core: Core, call: pb.TensorCall) -> None:
        self._core = core
        self._request = tensor_calls.request_in(call)
        self._inputs = tensor_calls.inputs_of(self._request)
        rules.limit_tensors(self._inputs)
        self._labels = [rules.input_label(tensor.name, position) for position, tensor in enumerate(self._inputs)]
        self.size = sum(map(_declared_size, self._labels, self._inputs))
        self._rooms: list[Array] = []

    def make_room(self) -> Filler:
        """Large tensors land where a worker can read them, and where a put can leave them."""
        to_keep = isinstance(self._request, pb.PutTensorsRequest)
        self._rooms = [self._core.residents.stage(tensor.size, to_keep) for tensor in self._inputs]
        return Filler(room.data for room in self._rooms)

    async def run(self, reservation: ByteReservation) -> DetachedReply:
        given = [
            await self._read(*each, reservation) for each in zip(self._labels, self._inputs, self._rooms, strict=True)
        ]
        self._rooms = []
        answer = await tensor_calls.run(self._core, self._request, given, reservation)
        heavy = any(array.dtype.hasobject or not array.flags.c_contiguous for array in answer.outputs.values())
        return await off_loop_if(heavy and reservation.size > LOOP_BYTES, reservation.caller, _detach, answer)

    async def _read(
        self, label: str, tensor: pb.Tensor, room: Array, reservation: ByteReservation
    ) -> tuple[str, Array | str]:
        if tensor.resident:
            return tensor.name, tensor.resident
        element = ElementType.named(tensor.datatype)
        heavy = element in _CHECKED and tensor.size > LOOP_BYTES
        # A view of the array itself can be traced to its region, and so is not copied for the worker.
        source: Any = room.data if element is ElementType.BYTES else room
        array = await off_loop_if(heavy, reservation.caller, tensors.from_raw, label, element, tensor.shape[:], source)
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


def _detach(answer: Response) -> DetachedReply:
    figures: dict[str, Any] = rules.timing(answer)
    reply = DetachedReply(pb.TensorsResponse(**figures), [])
    for name, array in answer.outputs.items():
        output = reply.message.outputs.add(name=name, datatype=ElementType.of(array.dtype).name, shape=array.shape)
        if answer.kept_as is None:
            reply.parts.append(tensors.to_raw(array))
            output.size = len(reply.parts[-1])
        else:
            output.resident, reply.message.lease_seconds = answer.kept_as[name], answer.lease_seconds
    return reply
