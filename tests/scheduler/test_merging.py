"""Requests that wait together, through both doors: which share a run, and that each still gets its own answer."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.arrays import floats
from tests.support.onnx_models import TABLE


@pytest.fixture
def together(server, stock, threads):
    """Queues the requests behind a held device. Returns their answers or errors, and how many runs succeeded."""

    def run(model, requests):
        for _ in range(2):  # how much may merge depends on how long the model's last runs took
            stock.infer(model, *requests[-1])
        before = server.statistics(model)["execution_count"]
        with server.device_held():
            calls = [
                threads.submit(stock.infer, model, *request, client=f"caller {index}")
                for index, request in enumerate(requests)
            ]
            server.wait_for_queue(len(requests))
        answers = [call.exception() or call.result() for call in calls]
        return answers, server.statistics(model)["execution_count"] - before

    return run


def test_each_gets_its_own_rows_and_only_the_outputs_it_named(together):
    a = [floats(10, 3, start=100), floats(2, 3, start=200), floats(10, 3, start=300)]
    named = [["sum"], ["difference"], []]
    answers, runs = together("pair", [({"b": x / 4, "a": x}, names) for x, names in zip(a, named, strict=True)])
    assert runs == 1
    assert [list(answer) for answer in answers] == [["sum"], ["difference"], ["sum", "difference"]]
    for x, answer in zip(a, answers, strict=True):
        for name, got in answer.items():
            np.testing.assert_array_equal(got, x * (1.25 if name == "sum" else 0.75))


@pytest.mark.parametrize(
    ("model", "shapes", "expected_runs"),
    [
        ("softmax_within", [(1, 16), (1, 20), (2, 16), (1, 20)], 2),
        ("softmax_across", [(2, 4)] * 3, 3),
        ("unproved", [(1, 2)] * 3, 3),
        ("declared", [(1, 2)] * 3, 1),
        ("declared", [(4, 2)] * 4, 2),
        ("declared_mixing", [(2, 4)] * 3, 3),
        ("declared_wrongly", [(1, 2)] * 3, 3),
        ("limited", [(1, 2)] * 3, 3),
        ("opted_out", [(1, 2)] * 3, 3),
        ("softmax_within", [(0, 4), (1, 4), (1, 4)], 2),
        ("softmax_within", [(1, 0), (1, 0)], 2),
    ],
)
def test_an_answer_in_company_equals_the_answer_alone(together, stock, model, shapes, expected_runs):
    random = np.random.default_rng(0)
    inputs = [{"x": random.standard_normal(shape).astype(np.float32)} for shape in shapes]
    answers, runs = together(model, [(x,) for x in inputs])
    assert runs == expected_runs
    for x, answer in zip(inputs, answers, strict=True):
        np.testing.assert_array_equal(answer["y"], stock.infer(model, x)["y"])


def test_the_log_names_the_node_that_prevents_merging(server):
    (line,) = [line for line in server.log().splitlines() if "'softmax_across'" in line]
    assert "run alone" in line
    assert "'normalise'" in line


def test_findings_are_never_split_as_if_they_were_rows(together):
    nothing, three = -floats(1, 3, 6), floats(1, 3, 6, start=1)
    # Three rows in and three findings out, so that the shapes alone would not give a wrong split away.
    answers, runs = together("detector", [({"candidates": x},) for x in (nothing, three, nothing)])
    assert runs == 3
    assert [answer["findings"].shape for answer in answers] == [(0, 6), (3, 6), (0, 6)]
    np.testing.assert_array_equal(answers[1]["findings"], three[0])


def test_a_request_that_broadcasts_runs_alone(together):
    answers, runs = together("pair", [({"a": floats(2, 3), "b": floats(1, 3, start=start)},) for start in (10, 20)])
    assert runs == 2
    assert [answer["sum"][:, 0].tolist() for answer in answers] == [[10, 13], [20, 23]]


def test_a_bad_index_fails_only_its_own_request(together):
    (first, bad, last), _ = together("lookup", [({"ids": ids},) for ids in ([1, 2], [99], [3])])
    assert isinstance(bad, InferenceServerException)
    assert "99" in bad.message()
    np.testing.assert_array_equal(first["vectors"], TABLE[[1, 2]])
    np.testing.assert_array_equal(last["vectors"], TABLE[[3]])
