"""Tensors as JSON arrays.

They are converted a piece at a time, so a large one neither holds the event loop nor becomes a list of Python objects.
"""

import codecs
import contextlib
import io
import itertools
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import MAX_RANK, Array, require_strings
from tensorpier_server.api.decoding import STRING_BYTES
from tensorpier_server.api.http import json_text
from tensorpier_server.api.numbers import narrow, require_values
from tensorpier_server.api.staging import Stage
from tensorpier_server.tenants.turns import next_turn

VALUES_IN_A_PIECE = 4096
_STRING_PIECE_BYTES = 32 * 1024
_LONGEST_NUMBER_BYTES = 128 * 1024  # with the brackets and white space around it
_SPACE = b" \t\r\n"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_VALUES_AS_ZEROS = bytes.maketrans(_NOT_STRUCTURE, b"0" * len(_NOT_STRUCTURE))
_BLANK_BRACKETS = bytes.maketrans(b"[]", b"  ")
_FLOATS = msgspec.json.Decoder(list[float], strict=False)
_INTEGERS = msgspec.json.Decoder(list[int], strict=False)
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "i": _INTEGERS,
    "u": _INTEGERS,
    "b": msgspec.json.Decoder(list[bool], strict=False),
    "O": msgspec.json.Decoder(list[str]),
}
_INVALID = msgspec.DecodeError, UnicodeDecodeError, RecursionError
_NOT_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}


async def decode(
    label: str,
    element: ElementType,
    shape: Sequence[int],
    text: memoryview,
    stage: Stage,
    reserve: Callable[[int], None],
) -> Array:
    """The tensor in `text`: a flat array, a nested one, or a lone value. Its size is reserved first."""
    require_json_form(label, element)
    dtype, is_strings = element.dtype, element is ElementType.BYTES
    decoder, values = _DECODERS.get(dtype.kind, _FLOATS), None
    if len(text) <= json_text.PIECE_BYTES and not is_strings:
        with contextlib.suppress(*_INVALID):  # most are short and flat
            values = decoder.decode(text)
    nesting = await nesting_of(text) if values is None else None
    count = len(values or ()) if nesting is None else nesting.total
    (require_strings if is_strings else require_values)(label, shape, count)
    reserve(count * (STRING_BYTES if is_strings else dtype.itemsize))
    array = np.empty(count, dtype) if is_strings else stage(count * dtype.itemsize).view(dtype)
    if nesting is None:
        assert values is not None
        array[:] = narrow(label, element, values)
        return array.reshape(shape)
    filled = 0
    try:
        if not count:
            msgspec.json.decode(text if len(text) <= _LONGEST_NUMBER_BYTES else b"[]", type=msgspec.Raw)
            return array.reshape(shape)
        async for run, mask, begun in _runs(text):
            if not (filled or nesting.may_hold(shape)) or not (due := nesting.room_in(mask, filled)):
                raise Cause.BAD_SHAPE.error(f"{label} has shape {list(shape)}, but its data is nested in another way")
            values = decoder.decode(b"[%b]" % json_text.edited(run, mask, _as_flat_json))
            if len(values) != due:
                raise Cause.BAD_SHAPE.error(f"{label} has an empty list where a value is due")
            array[filled : filled + due] = (
                list(map(str.encode, values)) if is_strings else narrow(label, element, values)
            )
            if begun is not None:
                if not is_strings:
                    raise msgspec.DecodeError("a long string")
                begun.write(array[filled])
                array[filled] = begun.getvalue()
            filled += due
    except _INVALID as failure:
        if is_strings:
            raise Cause.BAD_REQUEST.error(f"{label} is BYTES, so its data must be strings") from None
        problem = str(failure).partition(" - at ")[0]
        raise Cause.BAD_REQUEST.error(f"{label} holds a value that is not {element.name}: {problem}") from None
    return array.reshape(shape)


def encode(label: str, array: Array, as_list: bool = True) -> Iterator[bytes]:
    """The flat JSON array, in pieces that are quick to make."""
    if as_list:
        yield b"["
    for index, values in enumerate(batches(array)):
        if index:
            yield b","
        if not array.dtype.hasobject:
            yield _encode_numbers(values)
            continue
        try:
            if len(values) > 1:
                yield msgspec.json.encode(list(map(bytes.decode, values)))[1:-1]
                continue
            string, decoder = memoryview(values[0]), codecs.getincrementaldecoder("utf-8")()
            yield b'"'
            for start in range(0, len(string), _STRING_PIECE_BYTES):
                end = start + _STRING_PIECE_BYTES
                yield msgspec.json.encode(decoder.decode(bytes(string[start:end]), final=end >= len(string)))[1:-1]
            yield b'"'
        except UnicodeDecodeError:
            raise Cause.BAD_REQUEST.error(
                f"{label} holds bytes that are not UTF-8, which JSON cannot carry; ask for it as binary data"
            ) from None
    if as_list:
        yield b"]"


def batches(array: Array) -> Iterator[Array]:
    """The values in flat runs that are quick to encode. A long string is a run of its own."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, VALUES_IN_A_PIECE):
        values = flat[start : start + VALUES_IN_A_PIECE]
        if not array.dtype.hasobject or sum(map(len, values)) <= _STRING_PIECE_BYTES:
            yield values
            continue
        first = size = 0
        for index, string in enumerate(values):
            if (size := size + len(string)) > _STRING_PIECE_BYTES and index > first:
                yield values[first:index]
                first, size = index, len(string)
        yield values[first:]


def require_json_form(label: str, element: ElementType) -> None:
    if not element.in_open_protocol:
        raise Cause.BAD_DTYPE.error(f"{label} is {element.name}, which travels only as binary data")


class Nesting(NamedTuple):
    """How many values a JSON text has, and how many the first list at each depth holds, from the outside in."""

    total: int
    sizes: tuple[int, ...]

    @property
    def dims(self) -> list[int]:
        """The shape that its brackets have, if its lists are even."""
        return [outer // inner for outer, inner in itertools.pairwise((*self.sizes, 1))]

    def may_hold(self, shape: Sequence[int]) -> bool:
        """Spare and missing brackets do no harm. But lists of [3][2] under the shape [2, 3] could mean either."""
        given, due = ([size for size in dims if size != 1] for dims in (self.dims, shape))
        return math.prod(given) == self.total and (given == due or sorted(given) != sorted(due))

    def room_in(self, mask: bytes, start: int) -> int:
        """How many values a run from the index `start` has room for, or 0 if its lists are not like the first."""
        structure, tokens = mask.translate(None, _NOT_STRUCTURE), mask.translate(_VALUES_AS_ZEROS, _SPACE)
        count = structure.count(b",") + 1
        fits = _structure(self.sizes, start, count) == structure and b"0[" not in tokens and b"]0" not in tokens
        return count if fits else 0


async def nesting_of(text: memoryview) -> Nesting:
    commas, has_values, closing = 0, False, b""
    sizes: list[int] = []
    for position, _, mask in json_text.pieces(text):
        structure = closing + mask.translate(None, _NOT_STRUCTURE)
        while len(sizes) < MAX_RANK and (end := structure.find(b"]" * (len(sizes) + 1))) >= 0:
            sizes.append(commas + structure.count(b",", 0, end) + 1)
        closing = structure[len(structure.rstrip(b"]")) :][:MAX_RANK]
        commas += structure.count(b",")
        has_values = has_values or bool(mask.strip(b"[]," + _SPACE))
        if position >= json_text.PIECE_BYTES:
            await next_turn()
    return Nesting(commas + 1 if has_values else 0, tuple(reversed(sizes)))


def _structure(sizes: Sequence[int], start: int, count: int) -> bytes:
    """The brackets and commas around `count` values from the index `start`, in nested lists of these sizes."""
    opened = np.zeros(count + 1, np.intp)
    for size in sizes:
        opened[-start % size :: size] += 1
    repeats = np.ones((count, 3), np.intp)
    repeats[:, 0], repeats[:, 1] = opened[:-1], opened[1:]
    return np.frombuffer(b"[]," * count, np.uint8).repeat(repeats.ravel()).tobytes()[:-1]


async def _runs(text: memoryview) -> AsyncIterator[tuple[bytes, bytes, io.BytesIO | None]]:
    """The text in runs of whole values, each with its mask, and without the comma that follows it.

    If a run's first value is a long string, the run has only the end of it, and the third item has the rest, decoded.
    """
    run = mask = b""
    begun = None
    for position, piece, piece_mask in json_text.pieces(text):
        run, mask = (run + b" ", mask + b" ") if not piece_mask.strip(_SPACE) else (run + piece, mask + piece_mask)
        if position + len(piece) == len(text):
            break
        if (end := mask.rfind(b",")) >= 0:
            yield run[:end], mask[:end], begun
            run, mask, begun = run[end + 1 :], mask[end + 1 :], None
        elif mask.count(b'"') == 1 and len(run) - mask.index(b'"') > json_text.PIECE_BYTES:
            inside, begun = mask.index(b'"') + 1, begun or io.BytesIO()
            begun.write(msgspec.json.decode(b'"%b"' % run[inside:]).encode())
            run, mask = run[:inside], mask[:inside]
        elif mask.count(b"[") > MAX_RANK:
            raise json_text.too_deep()
        elif len(run) > _LONGEST_NUMBER_BYTES:
            raise msgspec.DecodeError("it is too long")
        if position >= json_text.PIECE_BYTES // 8:
            await next_turn()
    yield run, mask, begun


def _as_flat_json(text: bytes) -> bytes:
    return json_text.quote_non_finite(text.translate(_BLANK_BRACKETS))


def _encode_numbers(flat: Array) -> bytes:
    values = flat.tolist()
    if flat.dtype.kind not in "iub" and not math.isfinite(sum(values)):
        values = [value if math.isfinite(value) else _NOT_FINITE.get(value, "NaN") for value in values]
    return msgspec.json.encode(values)[1:-1]
