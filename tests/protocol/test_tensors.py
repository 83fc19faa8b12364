import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import ElementType, InvalidRequestError
from tensorpier.protocol import tensors
from tests.support.arrays import assert_same_bits, random_bits

SHAPES = st.lists(st.integers(0, 3), max_size=3).map(tuple)


@given(st.sampled_from(ElementType), SHAPES, st.integers(0, 99), st.booleans())
def test_raw_bytes_round_trip(element, shape, seed, strided):
    sent = random_bits(element, shape, seed)
    if strided and shape:
        sent = sent[::-2].T
    assert_same_bits(tensors.from_raw("x", element, sent.shape, tensors.to_raw(sent)), sent)


@given(st.sampled_from(ElementType), SHAPES | st.lists(st.integers(), max_size=3), st.binary(max_size=24))
def test_any_bytes_give_exactly_that_tensor_or_a_refusal(element, shape, raw):
    try:
        array = tensors.from_raw("input 'x'", element, shape, raw)
    except InvalidRequestError as refusal:
        assert "input 'x'" in str(refusal)
    else:
        assert (array.size, bytes(tensors.to_raw(array))) == (math.prod(shape), raw)


def test_strings_are_framed_by_little_endian_lengths():
    assert bytes(tensors.to_raw(np.array([b"", b"ab"], object))) == b"\0\0\0\0\2\0\0\0ab"
