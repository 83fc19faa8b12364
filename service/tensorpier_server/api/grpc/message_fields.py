"""Protobuf's wire format, for what its parser does too dearly: counting fields, and moving tensors' bytes."""

from collections.abc import Iterator
from typing import cast

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Buffer

UNCOUNTED_BYTES = 1024 * 1024
_MAX_FIELDS = 65536
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 3: 0, 4: 0, 5: 4}  # by wire type
_PLAIN_TYPES = (0, 1, 2, 5)  # all but groups
_DEEPEST = 8  # no request of ours nests further
# A message of more fields than this is left to the parser, which walks them faster than Python does.
_MOST_FIELDS_SEARCHED = 2048
# The fields that hold tensors' bytes, and those that lead to one.
_PAYLOADS = {
    "inference.ModelInferRequest.raw_input_contents",
    "tensorpier.v1.Tensor.data",
    "tensorpier.v1.TransferRequest.chunk",
}
_CONTAINERS = {
    *(f"tensorpier.v1.{request}.inputs" for request in ("InferRequest", "OpRequest", "PutTensorsRequest")),
    *(f"tensorpier.v1.TensorCall.{call}" for call in ("infer", "run_op", "put")),
}


def as_field(number: int, parts: list[Buffer]) -> list[Buffer]:
    """`parts` as the value of a length-delimited field, whose number is below 16."""
    head, size = bytearray([number << 3 | _LENGTH_DELIMITED]), sum(map(len, parts))
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return [head, *parts]


def cut_payloads(kind: type[Message], wire: bytes) -> tuple[bytes, list[memoryview] | None]:
    """Take the tensors' bytes out of a message, so that parsing it does not copy them.

    Returns a message in which each is replaced by its index, and views of them; see `payload`. A message that has
    none, or is unusual or malformed, comes back as it is, with None.
    """
    payloads: list[memoryview] = []
    try:
        parts = _cut(cast(Descriptor, kind.DESCRIPTOR), memoryview(wire), payloads, iter(range(_MOST_FIELDS_SEARCHED)))
    except ValueError:
        return wire, None
    return (b"".join(parts), payloads) if payloads else (wire, None)


def payload(value: bytes, payloads: list[memoryview] | None) -> Buffer:
    """The bytes of a tensor, given the value of its field and what `cut_payloads` returned."""
    return payloads[int.from_bytes(value)] if payloads and value else value


def _cut(kind: Descriptor, wire: memoryview, payloads: list[memoryview], allowance: Iterator[int]) -> list[Buffer]:
    parts: list[Buffer] = []
    kept_from = position = 0
    while position < len(wire):
        begin = position
        tag, position = _varint(wire, position)
        number, wire_type = tag >> 3, tag & 7
        if next(allowance, None) is None or not 0 < number < 1 << 29 or wire_type not in _PLAIN_TYPES:
            raise ValueError
        if wire_type != _LENGTH_DELIMITED:
            position = _varint(wire, position)[1] if wire_type == _VARINT else position + _FIXED_BYTES[wire_type]
            continue
        size, start = _varint(wire, position)
        if (position := start + size) > len(wire):
            raise ValueError
        if not size or (field := kind.fields_by_number.get(number)) is None:
            continue
        value: list[Buffer]
        if field.full_name in _PAYLOADS:
            value = [len(payloads).to_bytes(2)]
            payloads.append(wire[start:position])
        elif field.full_name in _CONTAINERS and field.message_type is not None:
            value = _cut(field.message_type, wire[start:position], payloads, allowance)
        else:
            continue
        parts += [wire[kept_from:begin], *as_field(number, value)]
        kept_from = position
    return [*parts, wire[kept_from:]]


def require_few_fields(kind: Descriptor, wire: bytes) -> None:
    """Refuse a message before it is parsed if it has too many fields: two bytes of wire can take a hundred."""
    if _count(kind, memoryview(wire), _MAX_FIELDS + 1, _DEEPEST) > _MAX_FIELDS:
        raise Cause.TOO_LARGE.error(f"the message has over {_MAX_FIELDS} fields outside its tensors' contents")


def _count(kind: Descriptor, wire: memoryview, most: int, depth: int) -> int:
    """Count the fields, up to `most`. It stops at anything malformed, as the parser will."""
    count = position = 0
    while position < len(wire) and count < most:
        count += 1
        tag, position = _varint(wire, position)
        if tag < 8:
            break
        if tag & 7 == _VARINT:
            _, position = _varint(wire, position)
        elif tag & 7 == _LENGTH_DELIMITED:
            size, start = _varint(wire, position)
            position, field = start + size, kind.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field is not None and field.name == "shape":
                count += size
            elif field is not None and field.message_type is not None and field.name != "contents" and depth:
                count += _count(field.message_type, wire[start:position], most - count, depth - 1)
        else:
            position += _FIXED_BYTES.get(tag & 7, len(wire))
    return count


def _varint(wire: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(wire[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return 0, len(wire)
