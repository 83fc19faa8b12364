import math
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier.protocol.errors import Cause, OdlaError
from tests.ops.calls import OPS, refused

POOLED = {"pooled_height": 2, "pooled_width": 3}


def parse(op, named, raw=None):
    return OPS.find(op).parse_params({**POOLED, **named} if op == "pytorch_roi_align" and not raw else named, raw)


@pytest.mark.parametrize(
    ("op", "name", "written", "meant"),
    [
        ("topk", "k", 5.0, 5),
        ("topk", "axis", -(2**31), -(2**31)),
        ("topk", "sorted", 0, False),
        ("topk", "sorted", 1.0, True),
        ("pytorch_roi_align", "spatial_scale", 2, 2.0),
        ("pytorch_roi_align", "spatial_scale", "-Infinity", -math.inf),
        ("pytorch_roi_align", "spatial_scale", 0.1, float(np.float32(0.1))),
        ("pytorch_roi_align", "spatial_scale", -3.4028235e38, float(np.finfo(np.float32).min)),
    ],
)
def test_values_are_taken_as_people_write_them(op, name, written, meant):
    value = getattr(parse(op, {name: written}), name)
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize("written", [1, 1.0, True, "center", "CENTER"])
def test_an_enum_goes_by_number_or_name(written):
    assert parse("onnx_nms", {"center_point_box": written}).center_point_box.name == "CENTER"


@pytest.mark.parametrize(
    ("op", "name", "value", "text"),
    [
        ("topk", "k", 2.5, "an integer from -1 to 2147483647, but 2.5 came"),
        ("topk", "k", -2, "but -2 came"),
        ("topk", "k", 2**31, "but 2147483648 came"),
        pytest.param("topk", "k", 1 << 20000, "but an integer of 20001 bits came", id="huge"),
        ("topk", "k", math.inf, "but inf came"),
        ("topk", "k", math.nan, "but nan came"),
        ("topk", "k", True, "but true came"),
        ("topk", "k", None, "but null came"),
        ("topk", "k", "5\n", r"but '5\n' came"),
        ("topk", "k", [5], "but [5] came"),
        ("topk", "sorted", 2, "true, false, 1 or 0, but 2 came"),
        ("topk", "num_outputs", 0, "from 1 to 2"),
        ("topk", "num_outputs", 3, "from 1 to 2"),
        ("onnx_nms", "center_point_box", 2, "0 (corners) or 1 (center), but 2 came"),
        ("onnx_nms", "center_point_box", "middle", "but 'middle' came"),
        ("pytorch_roi_align", "pooled_height", 0, "from 1 to"),
        ("pytorch_roi_align", "pooled_width", -1, "from 1 to"),
        ("pytorch_roi_align", "spatial_scale", 1e39, "float32 can hold"),
        ("pytorch_roi_align", "spatial_scale", math.nan, "float32 can hold"),
        pytest.param("pytorch_roi_align", "spatial_scale", 10**400, "float32 can hold", id="beyond-float64"),
    ],
)
def test_a_bad_value_is_refused_by_name(op, name, value, text):
    with refused(Cause.BAD_REQUEST, f"{op}: param {name} must be"):
        parse(op, {name: value})
    with refused(Cause.BAD_REQUEST, text):
        parse(op, {name: value})


def test_unknown_and_missing_params_are_refused():
    with refused(Cause.BAD_REQUEST, "unknown param 'dim'; the params are axis"):
        parse("gather", {"dim": 1})
    with refused(Cause.BAD_REQUEST, "missing: pooled_height, pooled_width"):
        OPS.find("pytorch_roi_align").parse_params({})


def test_names_come_in_any_letter_case_dotted_or_nested_but_only_once():
    due = parse("full_index", {"count": 2, "info.1.type": 5, "info.1.input_index": 1})
    assert parse("full_index", {"Count": 2, "INFO": [{}, {"type": 5, "Input_Index": 1}]}) == due
    assert parse("full_index", {"count": 2, "info.1": {"type": 5}, "info": {"1": {"input_index": 1}}}) == due
    with refused(Cause.BAD_REQUEST, "param k is given twice"):
        parse("topk", {"k": 1, "K": 2})
    with refused(Cause.BAD_REQUEST, "unknown param 'info.8'"):
        parse("full_index", {"count": 2, "info": [{}] * 9})


def test_a_list_is_padded_or_cut_to_the_length_in_use():
    assert parse("where_squeeze_gather", {"axes": [1, -1]}).axes == (1, -1, 0, 0, 0, 0, 0, 0)
    with refused(Cause.BAD_REQUEST, "at most 8 int32 numbers, but a list of length 9 came"):
        parse("where_squeeze_gather", {"axes": [0] * 9})
    pairs = {"class_num": 1, "anchors": [[10, 13], [16, 30]]}
    assert parse("paddle_yolo_box", pairs).anchors == (10, 13, 16, 30)
    assert parse("paddle_yolo_box", {**pairs, "anchors_size": 2}).anchors == (10, 13)
    with refused(Cause.BAD_REQUEST, "anchors_size must be from 0 to 4, the length of anchors, but 6 came"):
        parse("paddle_yolo_box", {**pairs, "anchors_size": 6})


def test_only_extras_go_beside_a_struct():
    assert parse("topk", {"num_outputs": 1}, bytes(12)).num_outputs == 1
    with refused(Cause.BAD_REQUEST, "param k is in the struct"):
        parse("topk", {"k": 1}, bytes(12))


def test_a_structs_values_are_checked_too():
    with refused(Cause.BAD_REQUEST, "param center_point_box"):
        parse("onnx_nms", {}, struct.pack("<ii", 2, 0))


def test_a_short_numeric_struct_reads_as_if_zeros_followed():
    assert parse("topk", {}, b"\x05") == parse("topk", {"k": 5, "axis": 0, "sorted": False, "descending": False})
    assert parse("topk", {}, b"").k == 0


@pytest.mark.parametrize(("op", "size"), [("gather", 0), ("gather", 3), ("onnx_nms", 4), ("gather", 5), ("topk", 13)])
def test_a_struct_of_another_size_is_refused(op, size):
    with refused(Cause.BAD_REQUEST, f"bytes, but {size} came"):
        parse(op, {}, bytes(size))


@pytest.mark.parametrize("padding", [b"", b"\xff\xff\xff"])
def test_padding_is_not_read_and_any_nonzero_byte_is_true(padding):
    raw = struct.pack("<iifiB", 2, 3, 1, -1, 7) + padding
    assert parse("pytorch_roi_align", {}, raw) == parse("pytorch_roi_align", {"align": True})


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("center01", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("key"), inner),
    max_leaves=2,
)


@given(st.sampled_from(list(OPS)), st.none() | st.binary(max_size=24), st.data())
def test_any_params_are_refused_or_survive_pickling(op, raw, data):
    names = st.sampled_from(["other", *(param["name"] for param in op.schema()["params"])])
    try:
        params = op.parse_params(data.draw(st.dictionaries(names, JSON, max_size=2)), raw)
    except OdlaError as refusal:
        assert refusal.cause is Cause.BAD_REQUEST
    else:
        assert repr(pickle.loads(pickle.dumps(params))) == repr(params)
