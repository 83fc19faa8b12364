import math

from tensorpier import ElementType
from tensorpier.protocol import tensors
from tests.fuzz import readings
from tests.fuzz.mutations import EDGE_INTEGERS, fuzz, mutate_bytes


def framed_strings(random):
    array = readings.some_tensor(random, ElementType.BYTES)
    shape, raw = list(array.shape), mutate_bytes(random, readings.as_raw(array))
    if random.random() < 0.3:
        shape = [random.choice([math.prod(shape) + 1, math.prod(shape) - 1, len(raw), random.choice(EDGE_INTEGERS)])]
    return shape, random.choice([bytes, bytearray, memoryview]), raw


def check_strings(given):
    shape, buffer, raw = given
    array = tensors.from_raw("x", ElementType.BYTES, shape, buffer(raw))
    readings.assert_declared(array, "BYTES", shape)
    readings.assert_holds_raw(array, raw)
    assert tensors.to_raw(array) == raw
    assert tensors.byte_size(array) >= len(raw)


def test_framed_strings_are_refused_or_come_back_the_same():
    fuzz(framed_strings, check_strings, inputs=10000)
