"""Ordinary requests from a stock client, through both doors."""

import numpy as np
import pytest

from tensorpier import ElementType
from tests.support.arrays import assert_same_bits, floats, random_bits
from tests.support.onnx_models import OPEN_TYPES
from tests.support.stock_client import StockClient


@pytest.mark.parametrize("element", OPEN_TYPES, ids=lambda element: element.name)
@pytest.mark.parametrize("shape", [(2, 3), (40, 500)])
def test_every_open_type_returns_bit_for_bit(stock, element, shape):
    sent = random_bits(element, shape)
    assert_same_bits(stock.infer(f"identity_{element.name.lower()}", {"x": sent})["y"], sent)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("sent", [np.array(2.0, np.float32), floats(0), floats(2, 0)], ids=["scalar", "0", "2x0"])
def test_scalars_and_empty_tensors(stock, sent, binary):
    assert_same_bits(stock.infer("identity_fp32", {"x": sent}, ["y"], binary=binary)["y"], sent)


def test_fp16_in_json(server):
    sent = np.array([0.5, 1.5], np.float16)
    assert_same_bits(StockClient(server, "http").infer("identity_fp16", {"x": sent}, ["y"], binary=False)["y"], sent)


@pytest.mark.parametrize("binary", [True, False])
def test_awkward_strings_pass_unchanged(stock, binary):
    sent = np.array([b"", "é".encode(), b"a\0"], object)
    got = stock.infer("identity_bytes", {"x": sent}, ["y"], binary=binary)["y"]
    assert [item.encode() if isinstance(item, str) else item for item in got] == sent.tolist()


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_and_infinities_keep_their_signs(stock, dtype, binary):
    sent = np.array([np.nan, np.inf, -np.inf, 1], dtype)
    model = f"identity_{ElementType.of(sent.dtype).name.lower()}"
    np.testing.assert_array_equal(stock.infer(model, {"x": sent}, ["y"], binary=binary)["y"], sent, strict=True)


def test_an_11_mb_tensor_with_default_settings(stock):
    sent = random_bits(ElementType.FP32, (2_750_000,))
    assert_same_bits(stock.infer("identity_fp32", {"x": sent})["y"], sent)


def test_large_tensors_at_once_are_not_crossed(stock, threads):
    sent = [floats(100_000 + 50_000 * index, start=index) for index in range(24)]
    for array, got in zip(sent, threads.map(lambda x: stock.infer("identity_fp32", {"x": x})["y"], sent), strict=True):
        assert_same_bits(got, array)


def test_only_the_named_outputs_come_back(stock):
    inputs = {"b": floats(1, 3), "a": floats(1, 3, start=10)}
    assert list(stock.infer("pair", inputs)) == ["sum", "difference"]
    assert {name: out.tolist() for name, out in stock.infer("pair", inputs, ["difference"]).items()} == {
        "difference": [[10, 10, 10]]
    }


@pytest.mark.parametrize(("asked", "served"), [("", "10"), ("1", "1"), ("2", "2")])
def test_the_highest_version_serves_unless_one_is_named(stock, asked, served):
    inputs = [stock.tensor("x", floats(1, 1, start=1))]
    result = stock.call("infer", "scale", inputs, model_version=asked, request_id="é <b>")
    response = result.get_response(as_json=True) if stock.door == "grpc" else result.get_response()
    assert (response["model_name"], response["model_version"], response["id"]) == ("scale", served, "é <b>")
    assert result.as_numpy("y").tolist() == [[int(served)]]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(stock, algorithm):
    options = {"compression_algorithm": algorithm}
    if stock.door == "http":
        options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    sent = floats(300, 300) % 7
    assert_same_bits(stock.infer("identity_fp32", {"x": sent}, **options)["y"], sent)


def test_unknown_parameters_are_ignored(stock):
    got = stock.infer("rows", {"x": floats(1, 4)}, parameters={"colour": "blue"}, priority=3, timeout=60_000_000)
    assert got["y"].tolist() == [[0, 1, 2, 3]]
