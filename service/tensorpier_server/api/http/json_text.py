"""Gets the text of a request ready for the decoder, which holds the GIL and makes an object of every value."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from tensorpier.protocol.errors import Cause

JSON_STRING = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)', re.DOTALL)
MAX_VALUES = 1 << 19  # outside tensors' data

_DATA = re.compile(rb'"data"\s*+:\s*+(?=\[)')
_ITEM = rb'(?:[^",:{}]++|"(?:[^"\\]++|\\.)*+")*+'
_ONE_ITEM, _WHOLE_ITEMS = re.compile(_ITEM, re.DOTALL), re.compile(rb"(?:%b,)*+" % _ITEM, re.DOTALL)
_PIECE_BYTES = 128 * 1024
_MOST_ARRAYS = 2048


class DataArray(NamedTuple):
    start: int
    end: int
    text: bytes | memoryview  # valid JSON


def quote_non_finite(text: bytes) -> bytes:
    """tritonclient writes bare NaN and Infinity, which JSON lacks."""
    # A search for one letter is many times faster than one for a word.
    if not ((b"N" in text and b"NaN" in text) or (b"I" in text and b"Infinity" in text)):
        return text
    parts = JSON_STRING.split(text)
    parts[::2] = [
        part.replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"').replace(b'-"Inf', b'"-Inf')
        for part in parts[::2]
    ]
    return b"".join(parts)


def require_few_values(text: bytes) -> None:
    if text.count(b",") < MAX_VALUES and text.count(b'"') < 4 * MAX_VALUES:
        return
    outline, strings = JSON_STRING.subn(b"0", text, MAX_VALUES)
    if strings == MAX_VALUES or outline.count(b",") >= MAX_VALUES:
        raise Cause.TOO_LARGE.error(f"the request's JSON has over {MAX_VALUES} values outside its tensors' data")


def data_arrays(text: bytes) -> list[DataArray]:
    """The arrays of plain values under a key `data`, which are nearly all of a large request."""
    arrays, position = [], 0
    for _ in range(_MOST_ARRAYS):
        if (key := _DATA.search(text, position)) is None:
            break
        position, array = _read_array(text, key.end())
        if array is not None:
            arrays.append(array)
    return arrays


def without(text: bytes, arrays: Iterable[tuple[bytes, DataArray]]) -> bytes:
    """Each array gives way to its mark."""
    parts, position = [], 0
    for mark, array in arrays:
        parts += [text[position : array.start], mark]
        position = array.end
    return b"".join([*parts, text[position:]])


def _read_array(text: bytes, start: int) -> tuple[int, DataArray | None]:
    """Checks it a piece at a time. Returns how far that got, and the array unless it holds an object."""
    pieces: list[bytes | memoryview] = []
    view, position, depth, is_changed = memoryview(text), start, 0, False
    while True:
        end = _end_of_piece(text, position)
        piece = quote_non_finite(text[position:end])
        outline = JSON_STRING.sub(b"0", piece) if b'"' in piece else piece
        opening = b"[" * depth + b"0," if depth else b""
        if b"[" in outline or b"]" in outline:
            depth += outline.count(b"[") - outline.count(b"]")
        if depth > 0 and text[end : end + 1] != b",":
            return end, None
        msgspec.json.decode(opening + piece + (b",0" + b"]" * depth if depth > 0 else b""), type=msgspec.Raw)
        is_changed |= len(piece) != end - position
        pieces.append(view[position:end] if len(piece) == end - position else piece)
        if not depth:
            return end, DataArray(start, end, b",".join(pieces) if is_changed else view[start:end])
        position = end + 1


def _end_of_piece(text: bytes, start: int) -> int:
    """At a comma outside strings, and no later than the end of the array."""
    stop = start + _PIECE_BYTES
    if text.find(b'"', start, stop) < 0 and text.find(b"}", start, stop) < 0:
        end = text.rfind(b",", start, stop)
    else:
        end = _end_of(_WHOLE_ITEMS, text, start, stop) - 1
    return end if end >= start else _end_of(_ONE_ITEM, text, start, len(text))


def _end_of(pattern: re.Pattern[bytes], text: bytes, start: int, stop: int) -> int:
    return found.end() if (found := pattern.match(text, start, stop)) else start
