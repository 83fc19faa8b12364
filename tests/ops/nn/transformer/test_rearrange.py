import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorpier import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tests.ops.calls import check, refused, run, zeros
from tests.ops.nn.references import check_hostile_calls, normal, run_on_torch
from tests.support.arrays import assert_same_bits, floats, random_bits

X = floats(2, 3, start=1)


@pytest.mark.parametrize(
    ("params", "due"),
    [
        ({}, X),
        ({"shape": [3, 1, 2]}, X.reshape(3, 1, 2)),
        ({"shape": [3, 2], "src_strides": [1, 3]}, X.T),
        ({"shape": 3, "src_offset": 3}, X[1]),
        ({"shape": [], "src_offset": 4}, X[1, 1]),
        ({"src_strides": [0, 1]}, X[[0, 0]]),
        ({"src_strides": [3, -1], "src_offset": 2}, X[:, ::-1]),
        ({"dst_strides": [1, 2]}, X.T.ravel()),
        ({"dst_strides": [5, 1]}, [1, 2, 3, 0, 0, 4, 5, 6]),
        ({"shape": [1, 6], "src_strides": [2**62, 1], "dst_strides": [0, 1]}, X.ravel()),
        ({"shape": [0, 9], "src_strides": [9, 9]}, zeros(0, 9)),
    ],
)
def test_rearrange(on_device, params, due):
    assert_same_bits(*on_device.run_op("rearrange", [X], params), np.array(due, np.float32))


@pytest.mark.parametrize("element", ["FP32", "FP16", "BF16", "FP64", "UINT16", "INT8", "FP8E4M3", "BOOL"])
def test_a_large_transposition_keeps_every_bit(on_device, element):
    x = random_bits(ElementType[element], (3, 301, 203))
    (y,) = on_device.run_op("rearrange", [x], {"shape": [203, 3, 301], "src_strides": [1, 301 * 203, 203]})
    assert_same_bits(y, x.transpose(2, 0, 1))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(-4, 9), st.integers(-1, 14)), max_size=3), st.integers(0, 20))
def test_any_layout_is_copied_element_by_element_or_refused(axes, offset):
    x, (shape, source, result) = floats(24, start=1), np.array(axes, int).reshape(-1, 3).T
    params = {"shape": shape.tolist(), "src_strides": source.tolist(), "dst_strides": result.tolist()}
    reads = [offset + int(source @ index) for index in np.ndindex(*shape)]
    writes = [int(result @ index) for index in np.ndindex(*shape)]
    inside = min(reads) >= 0 and max(reads) < x.size
    try:
        check("rearrange", [x], src_offset=offset, **params)
    except OdlaError as refusal:
        assert (refusal.cause, "dst_strides" in str(refusal)) == (Cause.BAD_STRIDES, inside)
        return
    assert (inside, min(writes), len(set(writes))) == (True, 0, math.prod(shape))
    due = zeros(max(writes) + 1)
    due[writes] = x[reads]
    for backend in (run, run_on_torch):
        assert_same_bits(*backend("rearrange", [x], src_offset=offset, **params), due)


@pytest.mark.parametrize(
    ("params", "cause", "text"),
    [
        ({"shape": [5]}, Cause.BAD_SHAPE, "must hold the 6 elements of input x"),
        ({"shape": [-2, -3]}, Cause.BAD_SHAPE, "negative dimension"),
        ({"shape": [1.5]}, Cause.BAD_REQUEST, "a list of at most 32 integers"),
        ({"src_strides": [1]}, Cause.BAD_STRIDES, "an entry for each axis"),
        ({"src_strides": [4, 1]}, Cause.BAD_STRIDES, "reaches element 6, but input x has 6"),
        ({"src_strides": [3, -1]}, Cause.BAD_STRIDES, "reaches element -2"),
        ({"dst_strides": [0, 1]}, Cause.BAD_STRIDES, "a stride of 0 on an axis of length 2"),
        ({"dst_strides": [2, 1]}, Cause.BAD_STRIDES, "must be at least 3 so that no elements overlap"),
        ({"dst_strides": [2**30, 1]}, Cause.TOO_LARGE, "max_response"),
        ({"shape": [2**15, 2**15], "src_strides": [0, 0]}, Cause.TOO_LARGE, "max_response"),
    ],
)
def test_refusals(on_device, params, cause, text):
    with refused(cause, text):
        on_device.run_op("rearrange", [X], params)


def test_hostile_calls():
    params = {"shape": [3, 2, 2], "src_strides": [1, 6, 3], "dst_strides": [8, 1, 3]}
    check_hostile_calls("rearrange", [normal(4, 5)], params)
    check_hostile_calls("rearrange", [normal(4, 5)], {})
