"""Ops through the server, by either door."""

import numpy as np
import pytest

import tensorpier
from tensorpier import ElementType, InfiniStatus, OdlaStatus
from tensorpier_server.ops import nn
from tests.ops.vector_cases import load_cases
from tests.support.arrays import assert_same_bits, floats, random_bits
from tests.support.onnx_models import ONNX_TYPES


@pytest.mark.parametrize("case", load_cases(), ids=repr)
def test_vectors_by_name_and_by_struct(pier, case):
    case.check(pier.run_op(case.op, case.inputs, case.params))
    case.check(pier.run_op(case.number, case.inputs, case.struct, extras=case.extras))


@pytest.mark.parametrize("element", ElementType, ids=lambda element: element.name)
def test_every_element_type_crosses_the_wire_bit_for_bit(pier, element):
    for shape in ((3, 5), (3, 20_000), (3, 0)):
        sent = random_bits(element, shape)
        assert_same_bits(pier.run_op("gather", [sent, np.arange(3)])[0], sent)
    assert pier.op_dtypes("gather", [element.dtype, np.int32]) == [element.dtype]


@pytest.mark.parametrize("element", ONNX_TYPES, ids=lambda element: element.name)
def test_models_take_every_type_that_onnx_runtime_has(pier, element):
    for shape in ((), (0,), (2, 3)):
        sent = random_bits(element, shape)
        assert_same_bits(pier.infer(f"identity_{element.name.lower()}", {"x": sent})["y"], sent)


def test_shapes_and_dtypes(pier):
    assert pier.op_shapes("topk", [(2, 6)], {"k": 5}) == [(2, 5), (2, 5)]
    assert pier.op_shapes(9, [(4,), ()], b"\0\0\0\0") == [()]
    assert pier.op_dtypes("TopK", [np.float32], {"k": 5}) == [np.float32, np.int32]


def test_the_listing_gives_each_schema(server, pier):
    listing = pier.ops()
    by_name = {op["name"]: op for op in listing if not op["name"].startswith("onnx.")}
    assert list(by_name) == sorted({case.op for case in load_cases()} | {op.name for op in nn.DEFINITIONS})
    assert by_name["topk"] == server.http("GET", "/v1/ops/17").json()
    assert [(param["name"], param["default"]) for param in by_name["gather"]["params"]] == [("axis", 0)]


@pytest.mark.parametrize(
    ("op", "inputs", "params", "status", "infini_status", "phrase"),
    [
        ("top_k", [], {}, "UNSUPPORTED_OP", "NOT_IMPLEMENTED", "topk"),
        ("topk", [floats(3)], {"kk": 1}, "INVALID_PARAM", "BAD_PARAM", "kk"),
        ("topk", [floats(3)], {"k": float("nan")}, "INVALID_PARAM", "BAD_PARAM", "k"),
        ("topk", [np.array([b"a"])], {}, "UNSUPPORTED_DATATYPE", "BAD_TENSOR_DTYPE", "BYTES"),
        ("onnx_nms", [floats(3), floats(3)], {}, "INVALID_PARAM", "BAD_TENSOR_SHAPE", "boxes"),
        ("gather", [floats(3), [7]], {}, "INVALID_PARAM", "BAD_PARAM", "7"),
        (
            "gather",
            [floats(1, 10**5), np.zeros(10**5, np.int32)],
            {},
            "MEM_ERROR",
            "INSUFFICIENT_WORKSPACE",
            "40000000000",
        ),
    ],
)
def test_refusals(pier, op, inputs, params, status, infini_status, phrase):
    with pytest.raises(tensorpier.OdlaError, match=phrase) as caught:
        pier.run_op(op, inputs, params)
    assert (caught.value.status, caught.value.infini_status) == (OdlaStatus[status], InfiniStatus[infini_status])


@pytest.mark.parametrize("depth", [16, 600])
def test_deeply_nested_params_are_refused(server, depth):
    nested = "[" * depth + "]" * depth
    reply = server.http("POST", "/v1/ops/topk/shapes", '{"shapes": [[4]], "params": {"k": ' + nested + "}}")
    assert reply.headers["odla-status"] == "ODLA_INVALID_PARAM"
    assert "nested" in reply.json()["error"]
