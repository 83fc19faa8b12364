"""Reads and rewrites an ONNX file without parsing its weights.

Parsing a whole model holds the GIL for as long as it takes to copy every weight, which stalls inference in the same
process. Here the weights are cut out of the encoded message first, so their pages are never touched.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from tensorpier.protocol.errors import Cause
from tensorpier_server.spec.file_formats import Format, format_of

LARGEST_KEPT_TENSOR = 4096
# protobuf's own limits
_DEEPEST_NESTING = 100
_LARGEST_FILE = 2**31 - 1

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

_MODEL = cast(Descriptor, onnx.ModelProto.DESCRIPTOR)
_TENSOR_DATA = {
    onnx.TensorProto.DESCRIPTOR.fields_by_name[f"{kind}_data"].number
    for kind in ("raw", "float", "double", "int32", "int64", "uint64", "string")
}
_ATTRIBUTE_LISTS = {
    onnx.AttributeProto.DESCRIPTOR.fields_by_name[name].number for name in ("floats", "ints", "strings")
}


class _Field(NamedTuple):
    """Where one field of an encoded message lies."""

    number: int
    start: int
    body: int
    end: int


def read_outline(path: Path) -> onnx.ModelProto:
    """The model at `path`, where large tensors keep their name, type and dims but no data."""
    with _mapped(path) as data:
        return onnx.ModelProto.FromString(_without_weights(data, 0, len(data), _MODEL, 0, lambda _: b""))


class EditableModel:
    """A model whose graph can be changed and written out again, with its weights copied from file to file.

    In `model`, each large tensor holds a placeholder in place of its data. Placeholders are random, so that a file
    cannot forge one and have some of its own bytes, which nothing has checked, parsed as a tensor's fields.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._secret = secrets.token_bytes(16)
        self._cut: dict[bytes, list[_Field]] = {}
        with _mapped(path) as data:
            self.model = onnx.ModelProto.FromString(_without_weights(data, 0, len(data), _MODEL, 0, self._placeholder))

    def write(self, file: BinaryIO) -> None:
        encoded = self.model.SerializeToString()
        with _mapped(self._path) as data, memoryview(data) as original:
            for piece in self._pieces(encoded, 0, len(encoded)):
                # `write` releases the GIL while it copies.
                file.write(original[piece.start : piece.stop] if isinstance(piece, range) else piece)
        file.flush()

    def _placeholder(self, fields: list[_Field]) -> bytes:
        body = self._secret + len(self._cut).to_bytes(8)
        field = _header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, len(body)) + body
        self._cut[field] = fields
        return field

    def _pieces(self, encoded: bytes, start: int, end: int) -> Iterator[bytes | range]:
        """The message, as bytes of its own and ranges of the original file."""
        for field in _fields(encoded, start, end):
            if encoded.find(self._secret, field.start, field.end) < 0:
                yield encoded[field.start : field.end]
            elif cut := self._cut.get(encoded[field.start : field.end]):
                yield from (range(each.start, each.end) for each in cut)
            else:
                inner = list(self._pieces(encoded, field.body, field.end))
                yield _header(field.number, sum(map(len, inner)))
                yield from inner


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if len(data) > _LARGEST_FILE:
                raise Cause.TOO_LARGE.error(
                    f"{path.name} is {len(data)} bytes, and an ONNX file must be under 2 GiB; "
                    "save the model with its weights as external data"
                )
            yield data
    except (ValueError, DecodeError) as failure:
        raise Cause.BAD_REQUEST.error(f"cannot read {path.name}: not an ONNX model: {failure}") from None
    except OSError as failure:
        raise Cause.BAD_REQUEST.error(f"cannot read {path.name}: {failure}") from None


def external_files_of(path: Path) -> list[str]:
    return [] if format_of(path) is Format.ORT else external_files(read_outline(path))


def external_files(model: onnx.ModelProto) -> list[str]:
    """The distinct locations of external data that any tensor in the model names."""
    locations = (entry.value for each in tensors_in(model) for entry in each.external_data if entry.key == "location")
    # protobuf hands over a string that is not UTF-8 as bytes.
    return list(dict.fromkeys(map(os.fsdecode, locations)))


def tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """Initializers and attributes, those of subgraphs and functions included."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, content in message.ListFields():
            if field.message_type is not None:
                for child in [content] if isinstance(content, Message) else content:
                    yield from tensors_in(child)


def _without_weights(
    data: mmap.mmap, start: int, end: int, kind: Descriptor, depth: int, replace: Callable[[list[_Field]], bytes]
) -> bytes:
    """`replace` gives what stands for the data fields of one large tensor."""
    if depth > _DEEPEST_NESTING:
        raise ValueError("messages nest too deeply")
    kept = bytearray()
    cut: list[_Field] = []
    uncopied = start
    for field in _fields(data, start, end):
        if kind is onnx.AttributeProto.DESCRIPTOR and field.number in _ATTRIBUTE_LISTS:
            break  # A list holds no tensor, and a tree ensemble's can have millions of entries.
        if kind is onnx.TensorProto.DESCRIPTOR and field.number in _TENSOR_DATA:
            replacement = b""
            # Each string is a field of its own, so neighbours are joined.
            cut.append(cut.pop()._replace(end=field.end) if cut and cut[-1].end == field.start else field)
        elif field.end - field.body > LARGEST_KEPT_TENSOR and (child := _message_kind(kind, field.number)):
            body = _without_weights(data, field.body, field.end, child, depth + 1, replace)
            replacement = _header(field.number, len(body)) + body
        else:
            continue
        kept += data[uncopied : field.start] + replacement
        uncopied = field.end
    return bytes(kept) + data[uncopied:end] + (replace(cut) if cut else b"")


def _message_kind(parent: Descriptor, number: int) -> Descriptor | None:
    field = parent.fields_by_number.get(number)
    return field.message_type if field else None


def _fields(data: mmap.mmap | bytes, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        tag, body = _read_varint(data, position, end)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, body = _read_varint(data, body, end)
        elif wire_type == _VARINT:
            length = _read_varint(data, body, end)[1] - body
        elif wire_type in (_FIXED32, _FIXED64):
            length = 4 if wire_type == _FIXED32 else 8
        else:
            raise ValueError(f"wire type {wire_type} at byte {position}")
        if tag >> 3 == 0 or body + length > end:
            raise ValueError(f"broken field at byte {position}")
        yield _Field(tag >> 3, position, body, body + length)
        position = body + length


def _read_varint(data: mmap.mmap | bytes, start: int, end: int) -> tuple[int, int]:
    """The number at `start`, and the position after it."""
    number = 0
    for index, byte in enumerate(data[start : min(start + 10, end)]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise ValueError(f"broken number at byte {start}")


def _header(number: int, length: int) -> bytes:
    return _encode_varint(number << 3 | _DELIMITED) + _encode_varint(length)


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
