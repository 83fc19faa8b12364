"""Near misses from a stock client get a message that names the cause, through both doors."""

import numpy as np
import pytest

from tests.support.arrays import floats
from tests.support.stock_client import StockClient

ROW = floats(1, 3)


@pytest.fixture(autouse=True)
def still_serving(stock):
    yield
    assert stock.infer("pair", {"a": ROW, "b": ROW})["sum"].tolist() == [[0, 2, 4]]


def test_too_many_bytes(stock):
    tensor = stock.tensor("x", floats(10))
    tensor.set_shape([2, 3])
    with stock.refused(400, "'x'", "24 bytes", "40"):
        stock.call("infer", "identity_fp32", [tensor])


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ([("a", ROW)], "'b' is missing"),
        ([("a", ROW), ("b", ROW), ("c", ROW)], "'c' is unknown"),
        ([("a", ROW), ("a", ROW)], "'a' was given twice"),
    ],
)
def test_wrong_input_names(stock, inputs, problem):
    with stock.refused(400, problem, "'a', 'b'"):
        stock.infer("pair", inputs)


def test_unknown_output(stock):
    with stock.refused(400, "'product' is unknown", "'sum', 'difference'"):
        stock.infer("pair", {"a": ROW, "b": ROW}, ["product"])


@pytest.mark.parametrize(("dtype", "name"), [(np.float64, "FP64"), (np.int32, "INT32")])
def test_wrong_datatype(stock, dtype, name):
    with stock.refused(400, "'a'", "FP32", name):
        stock.infer("pair", {"a": ROW.astype(dtype), "b": ROW})


def test_missing_batch_dimension(stock):
    with stock.refused(400, "[-1, 3]", "[3] came", "batch dimension"):
        stock.infer("pair", {"a": ROW[0], "b": ROW})


def test_wrong_fixed_dimension(stock):
    with stock.refused(400, "[-1, 3]", "[1, 4] came"):
        stock.infer("pair", {"a": floats(1, 4), "b": ROW})


def test_too_many_rows(stock):
    with stock.refused(400, "at most 4 rows", "5 came"):
        stock.infer("limited", {"x": floats(5, 2)})


def test_bytes_shape_that_counts_bytes(stock):
    tensor = stock.tensor("x", np.array([b"s" * 59], object))
    tensor.set_shape([59])
    with stock.refused(400, "59 strings", "1 came", "counts strings"):
        stock.call("infer", "identity_bytes", [tensor])


def test_too_many_tensors(stock):
    with stock.refused(400, "2000", "limit is 1024"):
        stock.infer("pair", [("a", ROW)] * 2000)


def test_bytes_that_json_cannot_carry(server):
    stock = StockClient(server, "http")
    sent = [stock.tensor("x", np.array([b"\xff"], object))]
    with stock.refused(400, "'y'", "UTF-8", "binary"):
        stock.call("infer", "identity_bytes", sent, outputs=[stock.output("y", binary=False)])


@pytest.mark.slow
def test_refused_requests_do_not_stay_in_memory(server, stock):
    process = server.worker().parent()
    before = process.memory_info().rss
    for _ in range(40):
        with stock.refused(400):
            stock.infer("pair", {"a": floats(1_000_000, 3), "b": floats(2, 3)})
    assert process.memory_info().rss - before < 200e6  # they add up to 480 MB


@pytest.mark.parametrize(
    ("shape", "problem"),
    [([-1, 4], "negative"), ([2**62, 2**62], "overflows"), ([0, 2**62], "overflows"), ([1] * 33, "limit is 32")],
)
def test_impossible_shapes(stock, shape, problem):
    tensor = stock.tensor("x", floats(4))
    tensor.set_shape(shape)
    with stock.refused(400, "'x'", problem):
        stock.call("infer", "identity_fp32", [tensor])


def test_unknown_model_and_version(stock):
    with stock.refused(404, "unknown model: 'nope'", "'colours'"):
        stock.infer("nope", {"x": ROW})
    with stock.refused(404, "version 3 is not found", "1, 2, 10"):
        stock.infer("scale", {"x": ROW}, model_version="3")


def test_a_failure_inside_the_model(stock):
    with stock.refused(400, "Gather", "99"):
        stock.infer("lookup", {"ids": [99]})


def test_a_result_that_cannot_be_allocated(stock):
    with stock.refused(413, "140737488355328 more bytes", "run_memory"):
        stock.infer("fill", {"shape": [2**45]})


def test_features_that_are_not_offered(stock):
    for method in ("get_trace_settings", "get_log_settings"):
        with stock.refused(501, "not offered"):
            stock.call(method)
    with stock.refused(501, "not offered"):
        stock.call("register_cuda_shared_memory", "region", b"aGFuZGxl", 0, 4)


def test_a_request_over_the_limit_states_both_sizes(strict_server, door):
    strict = StockClient(strict_server, door)
    with strict.refused(413, "is 4000", "1048576", "max_request"):
        strict.infer("identity_fp32", {"x": floats(1_000_000)})


def test_a_result_over_the_limit_states_both_sizes(strict_server, door):
    strict = StockClient(strict_server, door)
    with strict.refused(413, "4000000", "2097152", "max_response"):
        strict.infer("fill", {"shape": [1_000_000]})


@pytest.mark.parametrize("path", ["v1/ops/topk/run", "v1/tensors"])
def test_only_models_take_sequences(server, path):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}
    reply = server.http("POST", f"/{path}", {"inputs": [tensor], "parameters": {"sequence_id": 7}})
    assert (reply.code, "only a model's requests" in reply.json()["error"]) == (400, True)
