"""Bounds the fields of a large message before it is parsed: two bytes on the wire can take a hundred in memory."""

from google.protobuf.descriptor import Descriptor

from tensorpier.protocol.errors import Cause

UNCOUNTED_BYTES = 1024 * 1024
_MAX_FIELDS = 65536
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 3: 0, 4: 0, 5: 4}  # by wire type
_DEEPEST = 8  # no request of ours nests further


def require_few_fields(kind: Descriptor, wire: bytes) -> None:
    if _count(kind, memoryview(wire), _MAX_FIELDS + 1, _DEEPEST) > _MAX_FIELDS:
        raise Cause.TOO_LARGE.error(f"the message has over {_MAX_FIELDS} fields outside its tensors' contents")


def _count(kind: Descriptor, wire: memoryview, most: int, depth: int) -> int:
    """It stops at what is malformed, as the parser will."""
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
