"""A tensor's typed `contents`, read from the wire form in pieces. Parsed whole, they can take 19 times their size."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorpier.protocol import tensors
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.inference_pb import InferTensorContents
from tensorpier.protocol.tensors import Array
from tensorpier_server.api.decoding import STRING_BYTES
from tensorpier_server.api.grpc.message_fields import LENGTH_DELIMITED, as_field, field_at, parse, payload
from tensorpier_server.api.numbers import narrow, require_values
from tensorpier_server.api.staging import Stage
from tensorpier_server.tenants.turns import next_turn

_FIELDS = {
    ElementType.BOOL: "bool_contents",
    ElementType.INT8: "int_contents",
    ElementType.INT16: "int_contents",
    ElementType.INT32: "int_contents",
    ElementType.INT64: "int64_contents",
    ElementType.UINT8: "uint_contents",
    ElementType.UINT16: "uint_contents",
    ElementType.UINT32: "uint_contents",
    ElementType.UINT64: "uint64_contents",
    ElementType.FP32: "fp32_contents",
    ElementType.FP64: "fp64_contents",
    ElementType.BYTES: "bytes_contents",
}
_NAMES = {field.number: field.name for field in InferTensorContents.DESCRIPTOR.fields}
_FLOATS = {_FIELDS[element]: element.dtype for element in (ElementType.FP32, ElementType.FP64)}
_PIECE_BYTES = 16 * 1024
_FLOAT_PIECE_BYTES = 1024 * 1024  # packed floats are only copied
_STEPS_IN_A_PIECE = 256
# Unpacked numbers and short strings, as many as follow each other. It finds their end far faster than Python would.
_SHORT_FIELDS = re.compile(
    rb"(?:[\x08\x10\x18\x20\x28][\x80-\xff]{0,9}+[\x00-\x7f]|\x35.{4}|\x39.{8}|\x42(?:%b))*+"
    % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(128)),
    re.DOTALL,
)
_VARINT_END = re.compile(rb"[\x80-\xff]{0,9}+.?", re.DOTALL)

# The fields that a piece fills, each with its values.
_Piece = list[tuple[str, Any]]


class TypedContents:
    """One input's typed contents. `check` counts them and allocates nothing; `decode` then makes the tensor."""

    def __init__(
        self,
        label: str,
        element: ElementType,
        shape: Sequence[int],
        contents: InferTensorContents,
        payloads: list[memoryview] | None,
    ) -> None:
        self._label, self._element, self._shape = label, element, shape
        self._contents, self._payloads = contents, payloads
        self._count = tensors.element_count(label, shape)

    async def check(self) -> int:
        """Refuse values that do not match the type and the shape. Returns the bytes that the tensor will take."""
        label, element, given = self._label, self._element, 0
        if element not in _FIELDS and self._count:
            self._require_own_field([])
        for index, piece in enumerate(self._pieces()):
            if piece:
                self._require_own_field([name for name, _ in piece])
                given += len(piece[0][1])
            if index:
                await next_turn()
        if element is ElementType.BYTES:
            tensors.require_strings(label, self._shape, given)
            return given * STRING_BYTES
        require_values(label, self._shape, given)
        return given * element.dtype.itemsize

    async def decode(self, stage: Stage) -> Array:
        element, filled = self._element, 0
        is_strings = element is ElementType.BYTES
        size = self._count * element.dtype.itemsize
        array = np.empty(self._count, np.object_) if is_strings else stage(size).view(element.dtype)
        for index, piece in enumerate(self._pieces()):
            for _, values in piece:
                if is_strings:
                    values = np.fromiter(map(bytes, values), np.object_, len(values))
                elif not isinstance(values, np.ndarray):
                    values = narrow(self._label, element, values[:])
                array[filled : (filled := filled + len(values))] = values
            if index:
                await next_turn()
        return array.reshape(self._shape)

    def _pieces(self) -> Iterator[_Piece]:
        if self._payloads is None:  # the message was small, and has been parsed whole
            yield _filled(self._contents)
            return
        for index in self._contents.bytes_contents:  # a message may repeat `contents`, which then add up
            yield from _split(memoryview(payload(index, self._payloads)))

    def _require_own_field(self, filled: list[str]) -> None:
        label, name = self._label, self._element.name
        if (field := _FIELDS.get(self._element)) is None:
            raise Cause.BAD_REQUEST.error(
                f"{label} is {name}, which has no contents field; send it as raw data in raw_input_contents"
            )
        if filled != [field]:
            raise Cause.BAD_REQUEST.error(f"{label} is {name}, which goes in {field}, but {', '.join(filled)} came")


def _split(wire: memoryview) -> Iterator[_Piece]:
    """Cut serialized contents between fields, and within a long field between its values."""
    begin = position = steps = 0
    while position < len(wire):
        position = _end_of(_SHORT_FIELDS, wire, position, begin + _PIECE_BYTES)
        if position < len(wire):
            tag, start, end = field_at(wire, position)
            if end - start > _PIECE_BYTES and tag & 7 == LENGTH_DELIMITED:
                yield _filled(parse(InferTensorContents, wire[begin:position]))
                yield from _split_field(tag >> 3, wire[start:end])
                begin = end
            position, steps = end, steps + 1
        if position >= min(begin + _PIECE_BYTES, len(wire)) or steps >= _STEPS_IN_A_PIECE:
            yield _filled(parse(InferTensorContents, wire[begin:position]))
            begin, steps = position, 0


def _split_field(number: int, value: memoryview) -> Iterator[_Piece]:
    if (name := _NAMES.get(number)) is None:
        return
    if name == _FIELDS[ElementType.BYTES]:
        yield [(name, [value])]
    elif name in _FLOATS:
        if len(value) % _FLOATS[name].itemsize:
            raise Cause.BAD_REQUEST.error(f"the request is not a valid message: its {name} end within a number")
        for start in range(0, len(value), _FLOAT_PIECE_BYTES):
            yield [(name, np.frombuffer(value[start : start + _FLOAT_PIECE_BYTES], _FLOATS[name]))]
    else:
        end = 0
        while (start := end) < len(value):
            end = _end_of(_VARINT_END, value, min(start + _PIECE_BYTES, len(value) - 1), len(value))
            yield _filled(parse(InferTensorContents, b"".join(as_field(number, [value[start:end]]))))


def _end_of(pattern: re.Pattern[bytes], wire: memoryview, start: int, stop: int) -> int:
    return match.end() if (match := pattern.match(wire, start, stop)) else start


def _filled(contents: InferTensorContents) -> _Piece:
    return [(field.name, values) for field, values in contents.ListFields()]
