"""JSON of any length, read a piece at a time, since a parser holds the GIL until it has finished.

Each piece comes with its mask: the same bytes, with zeros for what is inside strings. Searching the mask finds the
JSON's structure.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import msgspec
import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.tenants.turns import next_turn

# The keys that lead to a value, with None for each array on the way.
Path: TypeAlias = Sequence[str | None]
_PathTest: TypeAlias = Callable[[Path], bool]

PIECE_BYTES = 32 * 1024
_FIRST_PIECE_BYTES = 512  # they double from here, so that a short value costs little
# These bound the one step in which an outline is parsed.
_MOST_OUTLINE_BYTES = 4 * 1024 * 1024
_MOST_VALUES = 1 << 19
_MOST_DECODED = 1 << 17  # keys and values that become Python objects
_LONG_NUMBER = b"0" * 400  # more digits than any float has; their cost is quadratic
_DEEPEST = 1000
_DEEPEST_KEY = 3  # that a path needs to name
_TOKENS_IN_A_TURN = 512

_TOKEN = re.compile(rb"[\[\]{}:,]|\Z")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_WORD_AT_END = re.compile(rb"[-A-Za-z]{0,9}\Z")
_ESCAPE_AT_END = re.compile(rb"(\\u[dD][89abAB]..)?(\\(u.{0,3})?)?\Z", re.DOTALL)


def pieces(text: memoryview, start: int = 0) -> Iterator[tuple[int, bytes, bytes]]:
    """Each piece's position, bytes and mask. No cut falls in a character, an escape, NaN or Infinity."""
    in_string, size = False, min(_FIRST_PIECE_BYTES, PIECE_BYTES)
    while start < len(text):
        piece = bytes(text[start : start + size])
        plain = _without_escaped_quotes(piece)
        if start + (end := size) < len(text):
            while text[start + end] & 0xC0 == 0x80 and end > size - 3:  # the middle of a UTF-8 character
                end -= 1
            for unfinished in (_WORD_AT_END, _ESCAPE_AT_END):
                end = next(unfinished.finditer(plain, end - 12, end)).start()
            piece, plain = piece[:end], plain[:end]
        yield start, piece, _mask(plain, in_string)
        in_string ^= plain.count(b'"') % 2 == 1
        start, size = start + len(piece), min(4 * size, PIECE_BYTES)


def edited(piece: bytes, mask: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """The piece, with `edit` applied to all but its strings."""
    if b"\0" not in mask:
        return edit(piece)
    codes = np.frombuffer(bytearray(edit(mask)), np.uint8)
    codes[codes == 0] = np.frombuffer(piece, np.uint8)[np.frombuffer(mask, np.uint8) == 0]
    return codes.tobytes()


def quote_non_finite(text: bytes) -> bytes:
    """Quote the bare NaN and Infinity that tritonclient writes, which JSON lacks, in a text without strings."""
    if b"N" not in text and b"I" not in text:
        return text
    return text.replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"').replace(b'-"Inf', b'"-Inf')


def as_strict_json(text: bytes) -> bytes:
    """A short text, with NaN and Infinity in quotes."""
    # A search for one letter is many times faster than one for a word.
    if (b"N" in text and b"NaN" in text) or (b"I" in text and b"Infinity" in text):
        return edited(text, _mask(_without_escaped_quotes(text), in_string=False), quote_non_finite)
    return text


def too_deep() -> OdlaError:
    return Cause.BAD_REQUEST.error("the request's JSON is nested too deeply")


def require_short(size: int) -> None:
    """Bound the bytes that are parsed in one step."""
    if size > _MOST_OUTLINE_BYTES:
        raise Cause.TOO_LARGE.error(f"the request's JSON is over {_MOST_OUTLINE_BYTES} bytes outside its tensors' data")


class Outline:
    """A long JSON text, cut down to what can be parsed in one step.

    Each value at a path that `is_bulk` is replaced by its index in `bulk`, unchecked. Long runs of white space are left
    out, and so is most of a long string at a path that `is_ignored`. The parser only scans what is ignored or `is_raw`,
    so that may hold more values. Unless the text `quotes_numbers`, its strings may hold any run of digits.
    """

    def __init__(
        self, is_bulk: _PathTest, is_ignored: _PathTest, is_raw: _PathTest, quotes_numbers: bool = True
    ) -> None:
        self.text = bytearray()
        self.bulk: list[memoryview] = []
        self._is_bulk, self._is_ignored, self._is_raw = is_bulk, is_ignored, is_raw
        self._quotes_numbers = quotes_numbers
        self._path: list[str | None] = []
        self._value_start = self._commas = self._decoded = self._tokens = 0
        self._is_in_decoded = True

    async def read(self, source: memoryview) -> None:
        start: int | None = 0
        while (start := await self._copy_to_bulk(source, start or 0)) is not None:
            end = await _end_of_bulk(source, start)
            self.text += b"%d" % len(self.bulk)
            self.bulk.append(source[start:end])
            self._tokens += _TOKENS_IN_A_TURN // 32
            start = end

    async def _copy_to_bulk(self, source: memoryview, start: int) -> int | None:
        """Returns where the next bulk value starts, if there is one."""
        for position, piece, mask in pieces(source, start):
            done = 0
            for token in _TOKEN.finditer(mask):
                self._copy(piece[done : token.start()], mask[done : token.start()], is_whole=not done and not token[0])
                done = token.end()
                if self._tokens >= _TOKENS_IN_A_TURN:
                    self._tokens = 0
                    await next_turn()
                if token[0] and self._follow(token[0]):
                    return position + done
        return None

    def _copy(self, text: bytes, mask: bytes, is_whole: bool) -> None:
        self._tokens += 1 + len(text) // 256
        if is_whole and mask.isspace():
            text = b" "
        elif len(text) >= len(_LONG_NUMBER):
            if not self._is_ignored(self._path[:_DEEPEST_KEY]):
                if _LONG_NUMBER in (text if self._quotes_numbers else mask).translate(_DIGITS_AS_ZEROS):
                    raise Cause.BAD_REQUEST.error(f"the request's JSON has a run of {len(_LONG_NUMBER)} or more digits")
            elif is_whole and mask.count(0) == len(mask):
                return
        self.text += edited(text, mask, quote_non_finite) if b"N" in mask or b"I" in mask else text
        require_short(len(self.text))

    def _follow(self, token: bytes) -> bool:
        """Copy a bracket, comma or colon, and follow the path. Returns whether a bulk value comes next."""
        path, is_bulk = self._path, False
        if token in b"[{":
            path.append(None)
        elif token in b"]}":
            del path[-1:]
        elif path:
            path[-1] = None
            if token == b":" and len(path) <= _DEEPEST_KEY:
                with contextlib.suppress(ValueError, msgspec.DecodeError):  # the parser will report it
                    path[-1] = msgspec.json.decode(self.text[self._value_start :], type=str)
                is_bulk = self._is_bulk(path)
                self._is_in_decoded = not (self._is_raw(path) or self._is_ignored(path))
        self.text += token
        self._value_start = len(self.text)
        self._commas += token == b","
        self._decoded += self._is_in_decoded and token not in b"]}"
        if len(path) > _DEEPEST:
            raise too_deep()
        if self._commas >= _MOST_VALUES or self._decoded > _MOST_DECODED:
            most = f"{_MOST_DECODED} known keys and" if self._decoded > _MOST_DECODED else _MOST_VALUES
            raise Cause.TOO_LARGE.error(f"the request's JSON has over {most} values outside its tensors' data")
        return is_bulk


async def _end_of_bulk(source: memoryview, start: int) -> int:
    """A bulk value holds no object. So it ends with the object that holds it, or at the comma before the next key."""
    comma = start
    for position, _, mask in pieces(source, start):
        end = min((found for mark in b"{}:" if (found := mask.find(mark)) >= 0), default=len(mask))
        if (found := mask.rfind(b",", 0, end)) >= 0:
            comma = position + found
        if end < len(mask):
            if mask[end] == ord("{"):
                raise Cause.BAD_REQUEST.error("the request is malformed: a tensor's data, or a file, holds an object")
            return comma if mask[end] == ord(":") else position + end
        if len(mask) > PIECE_BYTES // 2:
            await next_turn()
    return len(source)


def _without_escaped_quotes(text: bytes) -> bytes:
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _mask(plain: bytes, in_string: bool) -> bytes:
    if b'"' not in plain:
        return bytes(len(plain)) if in_string else plain
    codes = np.frombuffer(plain, np.uint8)
    is_inside = np.logical_xor.accumulate(is_quote := codes == ord('"')) ^ in_string
    return bytes((codes * (is_quote | ~is_inside)).data)
