"""A large body is parsed around its tensors' data, and must read as it would in one piece."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorpier import OdlaError
from tensorpier_server.api.http import bodies, json_text

VALUES = st.recursive(
    st.floats() | st.integers(0, 99) | st.text('a,:"\\[]{}', max_size=5) | st.sampled_from(["NaN", '"data":[']),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.just("data"), inner),
)
INPUTS = st.lists(st.fixed_dictionaries({"data": st.lists(VALUES, max_size=6)}, optional={"name": st.just("]")}))


def reading(text, small_bytes, piece_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SMALL_BYTES", small_bytes)
        patch.setattr(json_text, "_PIECE_BYTES", piece_bytes)
        try:
            body = bodies.parse(text, bodies.RunOpRequest)
        except OdlaError as refusal:
            return refusal.cause
    return msgspec.json.format(b"[%b]" % b",".join(bytes(tensor.data) or b"0" for tensor in body.inputs)), body.params


@settings(max_examples=80)
@given(INPUTS, VALUES, st.sampled_from([None, 1]), st.integers(1, 40), st.data())
def test_pieces_read_as_the_whole_does(inputs, params, indent, piece_bytes, data):
    text = json.dumps({"inputs": inputs, "params": params}, indent=indent).encode()
    at, put = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([b"", b",", b"]", b"[", b'"', b"}"]))
    for candidate in (text, text[:at] + put + text[at + 1 :]):
        assert reading(candidate, 0, piece_bytes) == reading(candidate, len(candidate), piece_bytes)
