"""When a busy worker gives its working memory back."""

import numpy as np
import pytest

from tensorpier_server.common.process_memory import Growth, Peak
from tests.support import onnx_models
from tests.support.server import Server, wait_until

MIB = 2**20


def first_excessive(samples):
    growth = Growth(100 * MIB)
    return next((held for held in samples if growth.is_excessive(held * MIB)), None)


def test_what_a_steady_load_needs_is_left_alone():
    assert first_excessive([400, 450, *[430, 500] * 100]) is None


def test_a_slow_rise_is_stopped_early():
    assert first_excessive(range(200, 600)) == 269


def test_a_steep_rise_is_stopped_at_once():
    assert first_excessive([400, 700, 1000]) == 700


def test_a_load_that_takes_back_what_was_trimmed_keeps_it_but_no_more():
    growth = Growth(100 * MIB).after_a_trim(900 * MIB, 100 * MIB)
    assert not any(growth.is_excessive(900 * MIB) for _ in range(100))
    assert growth.is_excessive(1700 * MIB)
    assert growth.after_a_trim(1700 * MIB, 100 * MIB).is_excessive(1700 * MIB)


def trims(run_seconds, megabytes=400):
    """The seconds at which a runner is trimmed that runs once in each."""
    peak, trimmed = Peak(0, 100 * MIB), []
    for now, seconds in enumerate(run_seconds):
        peak.ran(now, seconds)
        if peak.has_passed(now, megabytes * MIB):
            trimmed.append(now)
            peak = peak.after_a_trim(now, megabytes * MIB)
    return trimmed


def test_an_old_peak_goes_once_while_small_runs_go_on():
    assert trims([0.001, 0.5, *[0.001] * 100]) == [4]
    assert trims([0.001, 0.5, *[0.001] * 100], megabytes=110) == []


def test_steady_large_runs_are_seldom_trimmed_and_their_memory_goes_when_they_end():
    assert trims([0.5, 0.001] * 35 + [0.001] * 10) == [31, 62, 71]


@pytest.mark.slow
def test_a_busy_model_gives_back_the_memory_of_one_large_run(tmp_path):
    node, value = onnx_models.node, onnx_models.value
    nodes = [node("ConstantOfShape", ["n"], ["a"]), node("Sin", ["a"], ["b"]), node("ReduceMax", ["b"], ["y"])]
    built = onnx_models.model(nodes, [value("n", onnx_models.INT64, [1])], [value("y", onnx_models.FLOAT, [1])])
    onnx_models.save(built, tmp_path / "wide.onnx")
    with Server("--models", tmp_path) as server, server.client("http") as pier:

        def megabytes_after(count):
            pier.infer("wide", {"n": np.array([count])})
            return server.worker_megabytes()

        before = megabytes_after(4)
        assert megabytes_after(30 * MIB) > before + 100
        wait_until(lambda: megabytes_after(4) < before + 50, seconds=25)
