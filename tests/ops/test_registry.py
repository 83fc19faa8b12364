import json

import pytest
from pydantic import TypeAdapter

from tensorpier.protocol.documents import OpSchema
from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.bmcpu.numeric.sorting import TopK
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.registry import OpRegistry
from tests.ops.calls import ALL_OPS, OPS, refused


def test_ops_come_sorted_by_name():
    names = [op.name for op in OpRegistry(reversed(list(OPS)))]
    assert names == sorted(op.name for op in OPS)


@pytest.mark.parametrize("key", ["topk", "TopK", "17"])
def test_an_op_is_found_by_name_in_any_case_or_by_number(key):
    assert OPS.find(key).name == "topk"


@pytest.mark.parametrize("key", ["", "-17", "1000", "None", "²", pytest.param("9" * 5000, id="long")])
def test_an_unknown_op_is_refused(key):
    with refused(Cause.UNKNOWN_OP, "GET /v1/ops list them"):
        ALL_OPS.find(key)
    with refused(Cause.UNKNOWN_OP, "which device ops do not"):
        OPS.find(key)


def test_a_misspelt_op_gets_a_suggestion():
    with refused(Cause.UNKNOWN_OP, "unknown op 'top_k'; did you mean topk"):
        OPS.find("top_k")


def test_two_ops_cannot_share_a_number():
    class Twin(TopK):
        name = "twin"

    with pytest.raises(ValueError, match="topk and twin have the same name or number"):
        OpRegistry([Op(TopK()), Op(Twin())])


def test_an_op_needs_no_number():
    class Unnumbered(TopK):
        number = None

    assert not {"number", "struct_size"} & set(OpRegistry([Op(Unnumbered())]).find("topk").schema())


@pytest.mark.parametrize("op", list(OPS), ids=lambda op: op.name)
def test_a_schema_is_the_protocols_document(op):
    assert TypeAdapter(OpSchema).validate_json(json.dumps(op.schema(), allow_nan=False), strict=True) == op.schema()


def described(op, name):
    [param] = [param for param in OPS.find(op).schema()["params"] if param["name"] == name]
    return {key: value for key, value in param.items() if key not in ("name", "summary")}


def test_a_schema_gives_defaults_ranges_choices_and_offsets():
    optional = {"type": "int32", "required": False}
    assert described("topk", "k") == {**optional, "default": -1, "minimum": -1, "offset": 0}
    assert described("topk", "num_outputs") == {**optional, "default": 2, "minimum": 1, "maximum": 2}
    assert described("onnx_nms", "center_point_box")["choices"] == {"corners": 0, "center": 1}
    assert described("pytorch_roi_align", "pooled_width") == {**optional, "required": True, "minimum": 1, "offset": 4}
    assert [tensor["optional"] for tensor in OPS.find("topk").schema()["inputs"]] == [False, True]
