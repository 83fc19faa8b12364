"""ONNX's ops on a real server on each device. `make test-slow` runs this on the CPU, and `make test-gpu` on a GPU."""

import re

import ml_dtypes
import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support.devices import require_onnx
from tests.support.keyed_server import refusal

pytestmark = pytest.mark.slow


def floats(*shape):
    """Small whole numbers, which TF32 holds exactly."""
    return np.random.default_rng(len(shape)).integers(-8, 8, shape).astype(np.float32)


@pytest.fixture
def pier(on_device, device):
    require_onnx(device)
    return on_device


@pytest.mark.parametrize("rows", [0, 3, 4096])
def test_resident_tensors_go_in_and_stay(pier, rows):
    x, weights = floats(rows, 128), floats(128, 128)
    [product] = pier.run_op("onnx.MatMul", [pier.put(x), pier.put(weights)], keep=True)
    [same] = pier.run_op("onnx.Identity", [product], keep=True)
    [doubled] = pier.run_op("onnx.Add", [same, same], keep=True)
    np.testing.assert_array_equal(doubled.numpy(), 2 * (x @ weights))
    np.testing.assert_array_equal(product.numpy(), x @ weights)


def test_sizes_strings_and_narrow_floats_may_be_resident(pier):
    x = pier.put(np.arange(6).astype(ml_dtypes.bfloat16))
    [turned] = pier.run_op("onnx.Reshape", [x, pier.put(np.array([3, -1]))], keep=True)
    [whole] = pier.run_op("onnx.Cast", [turned], {"to": np.int32}, keep=True)
    [texts] = pier.run_op("onnx.Cast", [whole], {"to": "BYTES"}, keep=True)
    assert texts.numpy().tolist() == [[b"0", b"1"], [b"2", b"3"], [b"4", b"5"]]


def test_a_computation_passes_values_between_graphs_and_other_ops(pier):
    points, centres = floats(5000, 64), floats(64, 8)

    def build(graph):
        [scores] = graph.run_op("onnx.MatMul", [graph.argument("points", np.float32, (None, 64)), centres])
        [positive] = graph.run_op("relu", [scores])
        [largest] = graph.run_op("onnx.ReduceMax", [positive], {"opset": 13, "axes": [1]})
        return {"gaps": graph.run_op("onnx.Sub", [largest, scores])[0]}

    with pier.computation(build) as made:
        for rows in (5000, 7):
            scores = points[:rows] @ centres
            gaps = made.run({"points": pier.put(points[:rows])}, keep=True)["gaps"]
            np.testing.assert_array_equal(gaps.numpy(), scores.max(1, keepdims=True, initial=0) - scores)


def test_bad_indices_and_divisors_are_refused_on_any_device(pier):
    def of_constants(graph):
        return {"y": graph.run_op("onnx.ScatterElements", [floats(4), [10**9], floats(1)])[0]}

    invalid = OdlaStatus.INVALID_PARAM
    assert "out of range" in refusal(invalid, pier.run_op, "onnx.Gather", [floats(4, 2), [10**9]])
    assert "by zero" in refusal(invalid, pier.run_op, "onnx.Div", [[1, 2], [1, 0]])
    with pier.computation(of_constants) as made:
        assert re.match(r"step 'onnx.ScatterElements#1': .* out of range", refusal(invalid, made.run, {}))
