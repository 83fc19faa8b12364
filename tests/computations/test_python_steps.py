"""Ensembles whose steps are Python models, send many responses or keep a sequence's state."""

import shutil

import numpy as np
import pytest

from benchmarks.python_models.replies import REPOSITORY
from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.keyed_server import refusal
from tests.support.server import Server

CLASSES = {
    "widen": "def predict(self, inputs): return {'y': inputs['x'].astype('f4').reshape(1, 1)}",
    "offset": "def predict(self, inputs): return {'y': inputs['x'] + inputs['by']}",
}


def ensemble(*steps, inputs="count INT32 1", output="FP32 [1, 1]"):
    """Each step is its model, its inputs as NAME=VALUE, and its one output likewise."""

    def mapped(side, pair):
        return '{}_map {{ key: "{}" value: "{}" }}'.format(side, *pair.split("="))

    def step(model, *pairs):
        maps = [mapped("input", each) for each in pairs[:-1]] + [mapped("output", pairs[-1])]
        return f'step {{ model_name: "{model}" {" ".join(maps)} }}'

    listed = "".join(step(*each.split()) for each in steps)
    tensors = 'input {{ name: "{}" data_type: TYPE_{} dims: {} }}'.format(*inputs.split(" ", 2))
    tensors += 'output {{ name: "y" data_type: TYPE_{} dims: {} }}'.format(*output.split(" ", 1))
    return f'platform: "ensemble" {tensors} ensemble_scheduling {{ {listed} }}'


ENSEMBLES = {
    # Its last step needs nothing of the stream, and runs once.
    "each": ensemble(
        "decoupled count=count square=s", "widen x=s y=w", "triple x=w y=t", "offset x=t by=c y=y", "widen x=count y=c"
    ),
    "chained": ensemble("decoupled count=count square=s", "each count=s y=y"),
    "total": ensemble("decoupled count=count square=s", "sequence x=s told=y", output="INT64 [1, 6]"),
    "stateful": ensemble("sequence x=x told=y", inputs="x INT32 [1, 1]", output="INT64 [1, 6]"),
    "parallel": ensemble("decoupled count=count square=a", "decoupled count=count square=b", "offset x=a by=b y=y"),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("torch-cpu", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    for name in ("decoupled", "sequence"):
        shutil.copytree(REPOSITORY / name, folder / name)
    for name, method in CLASSES.items():
        (folder / f"{name}.py").write_text(f"class Model:\n    {method}")
    for name, config in ENSEMBLES.items():
        (folder / name).mkdir()
        (folder / name / "config.pbtxt").write_text(config)
    onnx_models.save(onnx_models.scale(3), folder / "triple.onnx")
    with Server("--models", folder, "--device", request.param) as running:
        yield running


def streamed(pier, model, count):
    return [outputs["y"].item() for outputs in pier.stream(model, {"count": np.int32([count])})]


def test_the_steps_after_a_decoupled_one_run_for_each_response(server, pier):
    before = server.statistics("widen")["inference_count"]
    assert streamed(pier, "each", 4) == [3 * number**2 + 4 for number in range(4)]
    assert server.statistics("widen")["inference_count"] - before == 4 + 1
    assert streamed(pier, "each", 0) == []
    assert streamed(pier, "chained", 3) == [1, 4, 7, 16, 31]
    assert server.http("GET", "/v2/models/each/config").json()["model_transaction_policy"] == {"decoupled": True}


def test_a_failure_follows_the_responses_before_it(pier):
    responses = pier.stream("each", {"count": np.int32([-2])})
    assert [next(responses)["y"].item() for _ in range(2)] == [-2, 1]
    assert "it ran out" in refusal(OdlaStatus.INVALID_PARAM, next, responses)
    assert "decoupled" in refusal(OdlaStatus.UNSUPPORTED_OP, pier.infer, "each", {"count": np.int32([1])})


def test_a_step_keeps_its_sequences_state_and_frees_its_slot_with_the_block(pier):
    for _ in range(6):  # more than it has slots
        with pier.sequence("stateful") as sequence:
            assert [sequence.infer({"x": np.int32([[x]])}, timeout=20)["y"][0, 0] for x in (1, 2, 3)] == [1, 3, 6]


def test_a_sequence_takes_a_streams_responses_as_one_run_of_requests(pier):
    with pier.sequence("total") as sequence:
        assert [each["y"][0, 0] for each in sequence.stream({"count": np.int32([4])})] == [0, 1, 5, 14]
        assert [each["y"][0, 0] for each in sequence.stream({"count": np.int32([3])}, end=True)] == [14, 15, 19]


def test_two_streams_side_by_side_are_refused(pier):
    assert "side by side" in refusal(OdlaStatus.UNRECOVERABLE_ERR, streamed, pier, "parallel", 1)
