"""The JSON of a request: bare NaN and Infinity are read, and values outside tensors' data are bounded."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import OdlaError
from tensorpier_server.api.http import bodies
from tests.support.http_codec import decode_body, decoding, parse, steps_of

VALUES = st.recursive(
    st.floats() | st.text('aNI-,:"\\[]', max_size=5) | st.sampled_from(["NaN", '"Infinity', "-Infinity\\"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.just("NaN"), inner),
)
MANY = b"[%b0]" % (b"0," * 2**19)


def assert_read_as_python_does(value):
    text = json.dumps(value).encode()
    assert json.loads(bytes(parse(text, msgspec.Raw))) == json.loads(text, parse_constant=str)


@given(VALUES)
def test_bare_words_are_quoted_and_strings_are_left_alone(value):
    assert_read_as_python_does(value)


@pytest.mark.parametrize("shift", range(11))
def test_no_word_is_cut_in_a_long_text(shift):
    assert_read_as_python_does([10**shift, *[-float("inf")] * 7000, *["NaN"] * 5000, float("nan")])


@pytest.mark.parametrize(
    ("kind", "form", "counts"),
    [
        (bodies.InferRequest, b'{"inputs":[{},{"data":%b}]}', False),
        (bodies.InferRequest, b'{"inputs":[{"d\\u0061ta":%b,"name":"}"}]}', False),
        (bodies.CreateRequest, b'{"computation":{},"constants":[{"data":%b}]}', False),
        (bodies.InferRequest, b'{"inputs":[{"shape":%b}]}', True),
        (bodies.InferRequest, b'{"inputs":[{"shape":%b}],"inputs":[]}', True),
        (bodies.RunOpRequest, b'{"inputs":[],"params":{"data":%b}}', True),
        (bodies.CreateRequest, b'{"computation":{"inputs":[{"data":%b}]}}', True),
    ],
)
def test_only_a_tensors_data_may_hold_any_number_of_values(kind, form, counts):
    if counts:
        with pytest.raises(OdlaError, match="values outside"):
            parse(form % MANY, kind)
    else:
        assert bytes(parse(form % MANY, kind).inputs[-1].data) == MANY


LONG = 2**21


def one_input(datatype, count, data, rest=b""):
    return b'{"inputs":[{"datatype":"%b","shape":[%d],"data":%b}]%b}' % (datatype, count, data, rest)


@pytest.mark.parametrize(
    "make",
    [
        lambda: one_input(b"FP32", LONG // 4, b"[%b0]" % (b"NaN," * (LONG // 4 - 1))),
        lambda: one_input(b"BYTES", LONG // 8, b'[%b""]' % (b'"[,]: ",' * (LONG // 8 - 1))),
        lambda: one_input(b"BYTES", 1, b'["%b"]' % (b"\\\\" * (LONG // 2))),
        lambda: one_input(b"INT8", 1, b"[%b1]" % (b" " * LONG)),
        lambda: one_input(b"INT8", 1, b'[%b0],"data":1' % (b'NaN,"a",' * (LONG // 8))),
        lambda: one_input(b"INT8", 1, b"[1]", b" " * 3 * LONG),
        lambda: one_input(b"INT8", 1, b"[1]", b',"unknown":{"text":"%b"}' % (b"0" * 3 * LONG)),
        lambda: one_input(b"INT8", 1, b"[1]", b',"unknown":[%b0]' % (b"[]," * 30_000)),
        lambda: b'{"inputs":[%b]}' % b",".join([b'{"datatype":"INT8","shape":[1,1],"data":[[1]]}'] * 1024),
    ],
    ids=[
        "numbers",
        "strings",
        "a string",
        "space in data",
        "data twice",
        "space",
        "an unknown field",
        "tiny values",
        "inputs",
    ],
)
def test_any_long_json_is_read_in_many_turns(make):
    (_, inputs), steps = steps_of(decoding(make(), b"", bodies.InferRequest, True))
    assert inputs[0][1].size
    assert steps >= 32


@pytest.mark.parametrize(
    ("rest", "phrase"),
    [
        (b',"id":%b' % (b"1" * 4000), "digits"),
        (b',"id":"%b"' % (b"a" * 3 * LONG), "bytes outside"),
        (b',"inputs":[{"data":[{}]}]', "holds an object"),
        (b',"inputs":[{"data":}]', "not valid JSON"),
        (b',"inputs":[{"data":[1,,]}],"inputs":[]', "not valid JSON"),
    ],
    ids=range(5),
)
def test_what_a_long_json_may_not_hold(rest, phrase):
    with pytest.raises(OdlaError, match=phrase):
        decode_body(one_input(b"INT8", 1, b"[1]", rest + b" " * 70_000), b"", bodies.InferRequest, True)


def test_the_last_of_a_repeated_key_counts_in_a_long_json_too():
    text = one_input(b"INT8", 1, b'[NaN],"data":[2]', b" " * 70_000)
    assert decode_body(text, b"", bodies.InferRequest, True)[1][0][1].tolist() == [2]


def test_values_that_are_only_scanned_may_be_more_than_those_that_are_decoded():
    many = b"[%b0]" % (b"0," * 2**17)
    assert bytes(parse(b'{"computation":%b}' % many, bodies.CreateRequest).computation) == many
    with pytest.raises(OdlaError, match="131072 known keys and values"):
        parse(b'{"computation":0,"constants":[{"shape":%b}]}' % many, bodies.CreateRequest)
