"""Tensors as JSON arrays.

Numbers are converted a chunk at a time, so a large tensor is never a whole list of Python objects.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import MAX_STRINGS, Array, require_strings, string_tensor
from tensorpier_server.api.http.bodies import JSON_STRING
from tensorpier_server.api.numbers import CHUNK_VALUES, narrow, require_values
from tensorpier_server.api.staging import Stage, on_heap

_CHUNK_BYTES = 8 * CHUNK_VALUES
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
# Blanked and not dropped, so that the string "[1" does not become a number.
_BLANK_BRACKETS = bytes.maketrans(b"[]", b"  ")
_FLOATS = msgspec.json.Decoder(list[float], strict=False)
_INTEGERS = msgspec.json.Decoder(list[int], strict=False)
_BOOLS = msgspec.json.Decoder(list[bool], strict=False)
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {"i": _INTEGERS, "u": _INTEGERS, "b": _BOOLS}
_NOT_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}


def decode(label: str, element: ElementType, shape: Sequence[int], text: bytes, stage: Stage = on_heap) -> Array:
    """The tensor in `text`, which is valid JSON: a flat array, one nested like the shape, or a lone value."""
    if element is ElementType.BYTES:
        return _decode_strings(label, shape, text)
    _require_json_form(label, element)
    count = _count_values(text)
    require_values(label, shape, count)
    _check_nesting(label, shape, text)
    array = stage(count * element.dtype.itemsize).view(element.dtype)
    decoder = _DECODERS.get(element.dtype.kind, _FLOATS)
    start = filled = 0
    while filled < count:
        end = text.find(b",", start + _CHUNK_BYTES)
        chunk = text[start:end] if end > 0 else text[start:]
        try:
            values = decoder.decode(b"[%b]" % chunk.translate(_BLANK_BRACKETS))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
            problem = str(failure).partition(" - at ")[0]
            raise Cause.BAD_REQUEST.error(f"{label} holds a value that is not {element.name}: {problem}") from None
        if len(values) != chunk.count(b",") + 1:
            raise Cause.BAD_SHAPE.error(f"{label} has an empty list where a value is due")
        array[filled : filled + len(values)] = narrow(label, element, values)
        start, filled = end + 1, filled + len(values)
    return array.reshape(shape)


def encode(label: str, element: ElementType, array: Array) -> bytes:
    _require_json_form(label, element)
    flat = array.ravel()
    chunks = [
        msgspec.json.encode(_values(label, element, flat[start : start + CHUNK_VALUES]))[1:-1]
        for start in range(0, flat.size, CHUNK_VALUES)
    ]
    return b"[%b]" % b",".join(chunks)


def _require_json_form(label: str, element: ElementType) -> None:
    if not element.in_open_protocol:
        raise Cause.BAD_DTYPE.error(f"{label} is {element.name}, which travels only as binary data")


def _count_values(text: bytes) -> int:
    return text.count(b",") + 1 if text.strip(b"[], \t\r\n") else 0


def _check_nesting(label: str, shape: Sequence[int], text: bytes) -> None:
    """Lists of [3][2] under the shape [2, 3] could mean either, so the nesting must follow the shape."""
    if 0 in shape or text.count(b"[") <= 1:
        return
    structure = text.translate(None, _NOT_STRUCTURE)
    depth = len(structure) - len(structure.lstrip(b"["))
    dims = list(shape)
    while 0 < depth <= len(dims):
        expected = b""
        for size in reversed([*dims[: depth - 1], math.prod(dims[depth - 1 :])]):
            expected = b"[%b]" % ((expected + b",") * size)[:-1]
        if expected == structure:
            return
        if dims.pop(0) != 1:  # a leading 1 may be left out
            break
    raise Cause.BAD_SHAPE.error(f"{label} has shape {list(shape)}, but its data is nested in another way")


def _decode_strings(label: str, shape: Sequence[int], text: bytes) -> Array:
    # Count and nesting are checked before any string is allocated, on a copy that has a 0 in place of each.
    structure = JSON_STRING.sub(b"0", text, MAX_STRINGS + 1)
    require_strings(label, shape, _count_values(structure))
    _check_nesting(label, shape, structure)
    if 0 in shape:
        return string_tensor(label, shape, [])
    try:
        strings = [str.encode(string) for string in np.array(msgspec.json.decode(text), np.object_).ravel()]
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError):
        raise Cause.BAD_REQUEST.error(f"{label} is BYTES, so its data must be strings") from None
    return string_tensor(label, shape, strings)


def _values(label: str, element: ElementType, flat: Array) -> object:
    if element is ElementType.BYTES:
        try:
            return [string.decode() for string in flat]
        except UnicodeDecodeError:
            raise Cause.BAD_REQUEST.error(
                f"{label} holds bytes that are not UTF-8, which JSON cannot carry; ask for it as binary data"
            ) from None
    values = flat.tolist()
    if flat.dtype.kind in "iub" or math.isfinite(sum(values)):
        return values
    return [value if math.isfinite(value) else _NOT_FINITE.get(value, "NaN") for value in values]
