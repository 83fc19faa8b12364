import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tensorpier import ElementType, OdlaError
from tensorpier_server.api.http import json_tensors
from tests.support.http_codec import decode_tensor, encode_tensor, in_pieces_of
from tests.support.onnx_models import OPEN_TYPES

NUMERIC = [element for element in OPEN_TYPES if element not in (ElementType.BYTES, ElementType.BF16)]
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
PIECES = st.integers(40, 60) | st.just(4096)
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text('[],"a1')
)
ANY_JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner))


@given(st.sampled_from(NUMERIC).flatmap(lambda element: hnp.arrays(element.dtype, SHAPES)), PIECES)
def test_numbers_survive_json_flat_or_nested(array, size):
    element = ElementType.of(array.dtype)
    flat = encode_tensor(array)
    nested = json.dumps(np.array(json.loads(flat), object).reshape(array.shape).tolist(), indent=1).encode()
    for text in (flat, nested):
        with in_pieces_of(size):
            np.testing.assert_array_equal(decode_tensor("x", element, array.shape, text), array, strict=True)


@given(st.lists(st.text('a"\\,[]Né€😀\n\0', max_size=200), min_size=1, max_size=4), st.booleans(), PIECES)
def test_strings_survive_json_wherever_they_are_cut(strings, escaped, size):
    text = json.dumps([[string] for string in strings], ensure_ascii=escaped).encode()
    with in_pieces_of(size):
        array = decode_tensor("x", ElementType.BYTES, [len(strings), 1], text)
    assert array.ravel().tolist() == [string.encode() for string in strings]
    assert json.loads(encode_tensor(array)) == strings


@given(hnp.array_shapes(min_dims=0, max_dims=3, max_side=4), st.lists(st.integers(0, 9), max_size=4), PIECES)
def test_spare_brackets_are_accepted(shape, places, size):
    array = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    for nested in (array, array.ravel()):
        for place in places:
            nested = np.expand_dims(nested, place % (nested.ndim + 1))
        text = json.dumps(nested.tolist(), indent=1).encode()
        with in_pieces_of(size):
            np.testing.assert_array_equal(decode_tensor("x", ElementType.INT32, shape, text), array, strict=True)
            assert decode_tensor("x", ElementType.INT32, [array.size], text).tolist() == array.ravel().tolist()


def test_a_quoted_number_may_be_cut_after_any_white_space():
    with in_pieces_of(40):
        for spaces in range(80):
            text = b'[1,%b2%b,%b"NaN"]' % (b" " * 10, b" " * 9, b" " * spaces)
            np.testing.assert_array_equal(decode_tensor("x", ElementType.FP32, [3], text), [1, 2, np.nan])


def test_long_strings_are_written_in_short_pieces():
    strings = ["", "😀\0" * 100_001, *["ab"] * 5000, "€" * 50_000, "z"]
    pieces = list(json_tensors.encode("x", np.array([string.encode() for string in strings], object)))
    assert json.loads(b"".join(pieces)) == strings
    assert max(map(len, pieces)) < 100_000


@pytest.mark.parametrize("text", [b"1[,2]", b"[1,]2", b"1,2", b"[1,2]]", b"[[1,2]", b"[1 2,3]", b"[1,2][]"])
def test_data_is_checked_though_no_parser_sees_it_whole(text):
    with pytest.raises(OdlaError, match="input 'x'"):
        decode_tensor("input 'x'", ElementType.INT8, [2], text)


@given(st.sampled_from(ElementType), SHAPES, ANY_JSON)
def test_any_json_gives_the_stated_tensor_or_a_refusal(element, shape, data):
    try:
        array = decode_tensor("input 'x'", element, shape, json.dumps(data).encode())
    except OdlaError as refusal:
        assert "input 'x'" in str(refusal)
    else:
        assert (array.shape, array.dtype) == (shape, element.dtype)


@pytest.mark.parametrize("element", [ElementType.INT32, ElementType.FP32, ElementType.BOOL])
@pytest.mark.parametrize("text", [b'"[1"', b'["1]"]', b'"[1]"'])
def test_a_string_with_brackets_is_no_number(element, text):
    with pytest.raises(OdlaError, match=f"holds a value that is not {element.name}"):
        decode_tensor("x", element, [1], text)


@pytest.mark.parametrize(("size", "value"), [(1, 10**4000), (10**4000, 1), (-(10**4000), 1)], ids=["value", "+", "-"])
def test_a_refusal_does_not_repeat_thousands_of_digits(size, value):
    with pytest.raises(OdlaError, match=r"10+\.\.\.0+") as refusal:
        decode_tensor("x", ElementType.INT8, [size], b"[%d]" % value)
    assert len(str(refusal.value)) < 200
