"""The JSON of a request: bare NaN and Infinity are read, and values outside tensors' data are bounded."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import OdlaError
from tensorpier_server.api.http import bodies

VALUES = st.recursive(
    st.floats() | st.text('aNI-,:"\\[]', max_size=5) | st.sampled_from(["NaN", '"Infinity', "-Infinity\\"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.just("NaN"), inner),
)
MANY = b"[%b0]" % (b"0," * 2**19)


def assert_read_as_python_does(value):
    text = json.dumps(value).encode()
    assert json.loads(bytes(bodies.parse(text, msgspec.Raw))) == json.loads(text, parse_constant=str)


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
            bodies.parse(form % MANY, kind)
    else:
        assert bytes(bodies.parse(form % MANY, kind).inputs[-1].data) == MANY
