"""The top k of an output as text, through stock tritonclient."""

import asyncio
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensorpier import OdlaError
from tensorpier_server.api import classification
from tensorpier_server.tenants.in_flight import UNCOUNTED
from tests.support.stock_stream import StockStream

SCORES = np.array([[0.1, 0.7, 0.2, 0.0], [4, 3, 2, 5]], np.float32)
BEST_TWO = [[b"0.700000:1:sea: lion", b"0.200000:2"], [b"5.000000:3", "4.000000:0:émeu".encode()]]


def classify(*arguments):
    return asyncio.run(classification.classify(*arguments, UNCOUNTED))


def classes(stock, model, scores, count, binary=True):
    output = stock.output("y", binary, class_count=count)
    return stock.call("infer", model, [stock.tensor("x", scores)], outputs=[output]).as_numpy("y").tolist()


def test_rows_get_their_labels(server, stock):
    assert classes(stock, "labelled", SCORES, 2) == BEST_TWO
    if stock.door == "http":
        assert classes(stock, "labelled", SCORES, 1, binary=False) == [["0.700000:1:sea: lion"], ["5.000000:3"]]
        return
    with StockStream(server) as stream:
        stream.send("labelled", {"x": SCORES}, outputs=[stock.output("y", class_count=2)])
        assert stream.reply().as_numpy("y").tolist() == BEST_TWO


def test_a_model_without_batching_is_ranked_as_a_whole(stock):
    assert classes(stock, "opted_out", SCORES, 2) == [b"5.000000:7", b"4.000000:4"]


def test_rows_are_ranked_apart_even_if_requests_do_not_merge(stock):
    assert classes(stock, "unproved", SCORES[:, :2], 1) == [[b"-0.100000:0"], [b"-3.000000:1"]]


def test_other_outputs_stay_numbers(stock):
    a = SCORES[:, :3]
    outputs = [stock.output("sum", class_count=1), stock.output("difference")]
    result = stock.call("infer", "pair", [stock.tensor("a", a), stock.tensor("b", a)], outputs=outputs)
    assert result.as_numpy("sum").tolist() == [[b"1.400000:1"], [b"8.000000:0"]]
    assert result.as_numpy("difference").tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("model", "scores", "expected"),
    [
        ("int8", np.array([-128, 127, 0], np.int8), "127:1 0:2 -128:0"),
        ("uint64", np.array([0, 2**64 - 2, 2**64 - 1], np.uint64), f"{2**64 - 1}:2 {2**64 - 2}:1 0:0"),
        ("fp16", np.array([0.5, 1.5], np.float16), "1.500000:1 0.500000:0"),
        ("bf16", np.array([0.5, 1.5], ml_dtypes.bfloat16), "1.500000:1 0.500000:0"),
        ("fp64", np.array([np.nan, 1, -np.inf, np.inf, 1]), "inf:3 1.000000:1 1.000000:4 -inf:2 nan:0"),
        ("fp32", np.array(2, np.float32), "2.000000:0"),
        ("fp32", np.empty(0, np.float32), ""),
    ],
)
def test_each_type_with_more_classes_asked_than_there_are(stock, model, scores, expected):
    assert classes(stock, f"identity_{model}", scores, 2**63 - 1) == expected.encode().split()


def test_refusals(stock):
    with stock.refused(400, "classification", "not negative"):
        classes(stock, "labelled", SCORES, -1)
    for model, values in (("bool", np.array([True])), ("bytes", np.array([b"a"], np.object_))):
        with stock.refused(400, model.upper(), "needs real numbers"):
            classes(stock, f"identity_{model}", values, 1)
    with stock.refused(413, "2000000 strings"):
        classes(stock, "identity_int8", np.zeros(2_000_000, np.int8), 2**40)


def test_an_output_too_wide_for_one_sort(stock):
    scores = np.zeros(600_000, np.int8)
    scores[[5, 300_000, 599_999]] = [1, 2, 1]
    assert classes(stock, "identity_int8", scores, 4) == [b"2:300000", b"1:5", b"1:599999", b"0:0"]


def test_long_labels_stop_at_the_limit():
    with pytest.raises(OdlaError, match=r"at least 2030 bytes, over the limit of 2000 \(max_response\)"):
        classify(np.ones((1000, 1), np.float32), (1000, 1), ["x" * 1000], 0, 2000)


@given(
    arrays.arrays(
        st.sampled_from([np.int8, np.uint8, np.int64, np.float16, np.float64]), arrays.array_shapes(min_dims=2)
    ),
    st.integers(1, 9),
    st.sampled_from([1, 4, 1000]),
)
def test_it_ranks_as_a_plain_sort_does(scores, count, sorted_values):
    shape = classification.result_shape("y", scores, count, by_rows=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classification, "_SORTED_VALUES", sorted_values)
        got = classify(scores, shape, (), 0, 2**30)
    for row, strings in zip(scores.reshape(len(scores), -1).tolist(), got, strict=True):
        order = sorted(range(len(row)), key=lambda at, row=row: (True, 0) if math.isnan(row[at]) else (False, -row[at]))
        assert [int(string.split(b":")[1]) for string in strings] == order[:count]
