"""Protobuf's wire format, for what its parser does too dearly: counting fields, and moving tensors' bytes."""

from functools import cache
from typing import Any, Final, TypeAlias, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.turns import next_turn

# A message of this size or less goes straight to the parser, which can make no more than about 200 KiB of it.
SMALL_MESSAGE_BYTES = 4096
_VARINT, LENGTH_DELIMITED = 0, 2
_START_GROUP, _END_GROUP = 3, 4
_FIXED_BYTES = {1: 8, 5: 4, _START_GROUP: 0, _END_GROUP: 0}  # by wire type
_MAX_FIELDS = 65536
_MAX_TEXT_BYTES = 4 * 1024 * 1024  # as a Python string, text can take four times its size
_PARSED_FIELD_BYTES = 128  # what two bytes of wire can become
_FIELDS_IN_A_TURN = 512
_INDEX_BYTES = 3

# How a length-delimited field is treated. One that holds a message has that message's descriptor instead.
_PAYLOAD: Final = "payload"
_CONTENTS: Final = "contents"
_TEXT: Final = "text"
_NUMBERS: Final = "numbers"
_Treatment: TypeAlias = str | Descriptor
_CUT_OUT = {
    "inference.ModelInferRequest.raw_input_contents": _PAYLOAD,
    "inference.ModelInferRequest.InferInputTensor.contents": _CONTENTS,
    "tensorpier.v1.Tensor.data": _PAYLOAD,
    "tensorpier.v1.TransferRequest.chunk": _PAYLOAD,
}


def parse(kind: type[Message], wire: Buffer) -> Any:
    """For a message that is known to be small, or to have few fields."""
    try:
        return kind.FromString(cast(bytes, wire))
    except DecodeError as failure:
        raise _invalid(str(failure)) from None


async def parse_request(kind: type[Message], wire: bytes, context: RequestContext) -> Any:
    """Parse a client's message, once what that takes has been checked against the limits and reserved.

    Unless it is small, its tensors' bytes and typed contents are neither parsed nor copied. They are left in the
    context's `payloads`, and each of their fields holds an index instead; see `payload`.
    """
    if len(wire) <= SMALL_MESSAGE_BYTES:
        return parse(kind, wire)
    scan = _Scan()
    rest = await scan.message(cast(Descriptor, kind.DESCRIPTOR), memoryview(wire))
    context.reservation.grow(scan.fields * _PARSED_FIELD_BYTES)
    context.payloads = scan.payloads or None
    return parse(kind, rest or wire)


def payload(value: bytes, payloads: list[memoryview] | None) -> Buffer:
    """The bytes of a tensor, given the value of its field and what `parse_request` left in the context."""
    return payloads[int.from_bytes(value)] if payloads and value else value


def as_field(number: int, parts: list[Buffer]) -> list[Buffer]:
    """`parts` as the value of a length-delimited field, whose number is below 16."""
    head, size = bytearray([number << 3 | LENGTH_DELIMITED]), sum(map(len, parts))
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return [head, *parts]


def field_at(wire: memoryview, position: int) -> tuple[int, int, int]:
    """The tag of the field that begins at `position`, and where its value starts and ends."""
    tag, start = _varint(wire, position, 5)
    if (wire_type := tag & 7) == LENGTH_DELIMITED:
        size, start = _varint(wire, start, 5)
        end = start + size
    elif wire_type == _VARINT:
        end = _varint(wire, start, 10)[1]
    elif wire_type in _FIXED_BYTES:
        end = start + _FIXED_BYTES[wire_type]
    else:
        raise _invalid(f"a field has the wire type {wire_type}")
    if tag < 8:
        raise _invalid("a field has the number 0")
    if end > len(wire):
        raise _invalid("a field runs past its end")
    return tag, start, end


class _Scan:
    """One pass over a request's wire form, which counts its fields and text and cuts out its payloads."""

    def __init__(self) -> None:
        self.fields = self._text_bytes = 0
        self._next_pause = _FIELDS_IN_A_TURN
        self.payloads: list[memoryview] = []

    async def message(self, kind: Descriptor, wire: memoryview) -> bytes | None:
        """The message with an index for each of its payloads, or None if it has none."""
        treatments, parts = _treatments(kind), list[Buffer]()
        kept_from = end = open_groups = 0
        while (begin := end) < len(wire):
            tag, start, end = field_at(wire, begin)
            open_groups += (tag & 7 == _START_GROUP) - (tag & 7 == _END_GROUP)  # what is in a group is unknown to us
            treatment = treatments.get(tag) if start < end and not open_groups else None
            self.fields += end - start if treatment is _NUMBERS else 1
            if self.fields >= self._next_pause:
                await self._pause()
            replacement = None
            if treatment is _TEXT:
                self._count_text(end - start)
            elif treatment is _PAYLOAD:
                replacement = self._cut_out(wire[start:end])
            elif treatment is _CONTENTS:
                index = self._cut_out(wire[start:end])
                replacement = inference_pb.InferTensorContents(bytes_contents=[index]).SerializeToString()
            elif isinstance(treatment, Descriptor):
                replacement = await self.message(treatment, wire[start:end])
            if replacement is not None:
                parts += [wire[kept_from:begin], *as_field(tag >> 3, [replacement])]
                kept_from = end
        return b"".join([*parts, wire[kept_from:]]) if parts else None

    def _cut_out(self, value: memoryview) -> bytes:
        self.payloads.append(value)
        return (len(self.payloads) - 1).to_bytes(_INDEX_BYTES)

    async def _pause(self) -> None:
        if self.fields > _MAX_FIELDS:
            raise Cause.TOO_LARGE.error(f"the message has over {_MAX_FIELDS} fields outside its tensors' contents")
        self._next_pause = min(self.fields + _FIELDS_IN_A_TURN, _MAX_FIELDS + 1)
        await next_turn()

    def _count_text(self, size: int) -> None:
        self._text_bytes += size
        if self._text_bytes > _MAX_TEXT_BYTES:
            raise Cause.TOO_LARGE.error(f"the message has over {_MAX_TEXT_BYTES} bytes of names, ids and other text")


@cache
def _treatments(kind: Descriptor) -> dict[int, _Treatment]:
    """By the tag of a length-delimited field."""
    treatments: dict[int, _Treatment] = {}
    for field in kind.fields:
        tag = field.number << 3 | LENGTH_DELIMITED
        if (treatment := _CUT_OUT.get(field.full_name, field.message_type)) is not None:
            treatments[tag] = treatment
        elif field.type != FieldDescriptor.TYPE_BYTES:
            treatments[tag] = _TEXT if field.type == FieldDescriptor.TYPE_STRING else _NUMBERS
    return treatments


def _varint(wire: memoryview, position: int, most_bytes: int) -> tuple[int, int]:
    if position < len(wire) and (value := wire[position]) < 0x80:
        return value, position + 1
    value = 0
    for index, byte in enumerate(wire[position : position + most_bytes]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise _invalid("a number has no end")


def _invalid(reason: str) -> OdlaError:
    return Cause.BAD_REQUEST.error(f"the request is not a valid message: {reason}")
