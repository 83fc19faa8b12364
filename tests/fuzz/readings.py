"""Valid tensors to start from, and plain readings of the wire formats that share no code with the server's."""

import io
import json
import math
import re
import struct
from functools import cache
from random import Random

import numpy as np

from tensorpier import ElementType
from tests.fuzz.mutations import SEED

STRINGS = [b"", b"a", b"1", b"NaN", b'[",]\\', "é😀".encode(), b"\0\0\0\0", b"\1\0\0\0x"]
DATATYPES = list(ElementType.__members__)
OPEN_TYPES = [element for element in ElementType if element.in_open_protocol]
_BARE_KEY = re.compile(r"([{,]\s*)(NaN|-?Infinity)(?=\s*:)")


def pooled(make):
    """Picks from a thousand of its results, since making a valid input takes longer than parsing it."""
    made = cache(lambda number, *arguments: make(Random(f"{SEED} {number}"), *arguments))
    return lambda random, *arguments: made(random.randrange(1000), *arguments)


def some_tensor(random, element):
    shape = [random.choice([1, 1, 2, 2, 3, 3, 4, 0]) for _ in range(random.choice([0, 1, 1, 2, 2, 3]))]
    count = math.prod(shape)
    if element is ElementType.BYTES:
        return np.array(random.choices(STRINGS, k=count), object).reshape(shape)
    if element is ElementType.BOOL:
        return np.array(random.choices([True, False], k=count), bool).reshape(shape)
    return np.frombuffer(random.randbytes(count * element.dtype.itemsize), element.dtype).reshape(shape)


def as_json(random, array):
    """Flat or nested."""
    values = [value.decode() if isinstance(value, bytes) else value for value in array.ravel().tolist()]
    return random.choice([values, np.array(values, object).reshape(array.shape).tolist()])


def as_raw(array):
    if array.dtype.hasobject:
        return b"".join(struct.pack("<I", len(string)) + string for string in array.flat)
    return array.tobytes()


def read_json(text):
    """The server takes a bare NaN or Infinity for its quoted form anywhere, so even for a key."""
    text = _BARE_KEY.sub(r'\1"\2"', text.decode("utf-8-sig", "surrogateescape"))
    return json.loads(text, parse_constant=str, parse_int=_integer)


def _integer(digits):
    return int(digits) if len(digits) < 1000 else math.inf


def unquoted(number):
    return json.loads(number) if isinstance(number, str) else number


def assert_declared(array, datatype, shape):
    assert array.dtype == ElementType.named(datatype).dtype
    assert list(array.shape) == list(map(unquoted, shape))


def assert_holds_raw(array, raw):
    if array.dtype.hasobject:
        stream = io.BytesIO(raw)
        for string in array.flat:
            assert struct.unpack("<I", stream.read(4)) == (len(string),)
            assert type(string) is bytes and string == stream.read(len(string))
        assert not stream.read()
    else:
        assert array.tobytes() == raw
        assert array.dtype != bool or set(raw) <= {0, 1}


def assert_holds_json(array, data):
    nesting, level = [], [data]
    while level and all(isinstance(item, list) for item in level):
        nesting.append({len(item) for item in level})
        level = [inner for item in level for inner in item]
    if not array.size:
        assert not json.dumps(data).strip("[], ")
        return
    assert all(len(sizes) == 1 for sizes in nesting), "the lists are ragged"
    given, due = [size for (size,) in nesting if size != 1], [size for size in array.shape if size != 1]
    assert given == due or sorted(given) != sorted(due), "the lists are transposed"
    assert_holds_values(array, level)


def assert_holds_values(array, values):
    """Numbers may be in quotes. Floats are rounded, but not to an infinity."""
    assert len(values) == array.size
    for held, value in zip(array.ravel().tolist(), values, strict=True):
        if array.dtype.hasobject:
            assert held == (value if isinstance(value, bytes) else value.encode())
        elif array.dtype == bool:
            assert str(value).lower() == str(held).lower() or float(value) == held
        elif array.dtype.kind in "iu":
            assert not isinstance(value, bool)
            assert held == unquoted(value)
        else:
            assert not isinstance(value, bool)
            rounded = float(array.dtype.type(float(value)))
            assert repr(held) == repr(rounded) or (value, held) == ("-0", 0)  # an integer, so its zero has no sign
            assert math.isfinite(held) == (str(value).lower().lstrip("+-") not in ("nan", "inf", "infinity"))
