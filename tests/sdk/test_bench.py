"""`tensorpier bench` against a real server, and the inputs that it makes up."""

import json
import signal
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tensorpier import ElementType, OdlaError
from tensorpier._bench_inputs import complete_inputs
from tensorpier._cli import app
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.server import BIN, Server, wait_until


def bench(url, *arguments):
    return CliRunner().invoke(app, ["bench", "--url", url, "-d", "0.02", *map(str, arguments)], catch_exceptions=False)


def report(url, *arguments):
    result = bench(url, "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def shapes(url, *arguments):
    return {tensor["name"]: tensor["shape"] for tensor in report(url, "-c", "1", *arguments)["inputs"]}


def specs(**declared):
    return [{"name": name, "datatype": datatype, "shape": shape} for name, (datatype, shape) in declared.items()]


def test_the_figures_agree_with_the_servers_own(server, door):
    before = server.statistics("pair")["inference_count"]
    levels = report(server.url(door), "pair", "-c", "1,4", "-c", "2", "--batch", 5, "--seconds", 0.1)["levels"]
    assert [level["concurrency"] for level in levels] == [1, 4, 2]
    rows = server.statistics("pair")["inference_count"] - before
    untimed = rows / 5 - sum(level["requests"] for level in levels)
    assert 2 <= untimed <= 1 + 1 + 4 + 2
    for level in levels:
        assert level["errors"] == 0
        assert level["seconds"] >= 0.1
        assert level["requests_per_second"] == pytest.approx(level["requests"] / level["seconds"])
        assert 0 < level["p50_ms"] <= level["p90_ms"] <= level["p99_ms"] <= 1000 * level["seconds"]
        assert 0 < level["device_ms"] < level["queue_ms"] + level["device_ms"] < 1000 * level["seconds"]


def test_the_table(server):
    title, header, *rows = bench(server.url("grpc"), "lookup").stdout.splitlines()
    assert title == "lookup on ids INT64 [1]; 0.02 s for each line"
    assert header.split()[:3] == ["concurrency", "requests/s", "p50"]
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [(str(2**power), "0") for power in range(6)]


def test_every_element_type_can_be_made_up(server):
    for element in onnx_models.ONNX_TYPES:
        (tensor,) = report(server.url("http"), f"identity_{element.name.lower()}", "-c", 1, "-d", 0.001)["inputs"]
        assert tensor["datatype"] == element.name


def test_shapes_come_from_flags_and_files(server, tmp_path):
    url = server.url("http")
    np.save(tmp_path / "b.npy", floats(7, 3))
    assert shapes(url, "spin") == {"steps": []}
    assert shapes(url, "scale", "--version", 2) == {"x": [1, 32]}
    assert shapes(url, "scale", "-b", 3, "--length", 5) == {"x": [3, 5]}
    for spelling in ("x=2,9", "x:2,9", "2x9", "x=[2, 9]"):
        assert shapes(url, "scale", "--shape", spelling) == {"x": [2, 9]}
    assert shapes(url, "pair", f"b={tmp_path}/b.npy") == {"a": [7, 3], "b": [7, 3]}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("nope", "unknown model: 'nope'"),
        ("pair -c 0", "from 1 to 256"),
        ("pair -c 1,many", "'1,many'"),
        ("pair -d nan", "--seconds must be above 0"),
        ("pair --shape 1,3", "inputs: a, b"),
        ("pair --shape a=-1,3", "not of the form"),
        ("pair --shape a=1,4", "input 'a'"),
        ("pair --length 4", "--length has no effect"),
        ("spin --batch 4", "--batch has no effect"),
        ("pair --batch 1000000000000", "24,000,000,000,000 bytes"),
    ],
)
def test_mistakes_are_named(server, arguments, text):
    # The command prints these two kinds of error as one line.
    with pytest.raises((ValueError, OdlaError), match=text):
        bench(server.url("http"), *arguments.split())


def test_refusals_are_counted_and_not_retried(strict_server, tmp_path):
    np.save(tmp_path / "steps.npy", np.int64(50_000))
    (level,) = report(strict_server.url("grpc"), "spin", tmp_path / "steps.npy", "-c", 32)["levels"]
    assert level["requests"] > 0
    assert level["errors_by_status"] == {"ODLA_RECOVERABLE_ERR": level["errors"]}
    assert "max_queue" in level["first_error"]


def started(server, door, *arguments):
    """The command in a process of its own, once it is measuring."""
    before = server.statistics("rows")["inference_count"]
    command = [BIN / "tensorpier", "bench", "rows", "--url", server.url(door), *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: server.statistics("rows")["inference_count"] > before + 10)
    return process


def test_ctrl_c_prints_what_there_is(server, door):
    process = started(server, door, "-c", "2,4", "--seconds", "60", "--json")
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    (level,) = json.loads(output)["levels"]
    assert (process.returncode, level["requests"] > 0, level["errors"]) == (130, True, 0)
    assert errors.endswith("tensorpier: interrupted\n")
    assert "Traceback" not in errors


@pytest.mark.slow
def test_it_stops_when_the_server_has_gone(model_folder):
    with Server("--model", f"rows={model_folder}/rows.onnx") as server:
        process = started(server, "http", "-c", ",".join(["1"] * 60), "--seconds", "1")
    output, errors = process.communicate()
    assert output.splitlines()[-1].split()[1:3] == ["0.00", "-"]
    assert process.returncode == 1
    assert "cannot reach a server" in errors


def test_a_language_models_inputs_agree_with_each_other():
    tokens = ("INT64", [-1, -1])
    decoder = specs(input_ids=tokens, attention_mask=tokens, token_type_ids=tokens, position_ids=tokens)
    decoder += specs(past_key=("FP32", [-1, 12, -1, 64]), use_cache_branch=("BOOL", [1]), lengths=("INT32", [-1]))
    inputs = complete_inputs(decoder, [], ["input_ids=2,3"], None, None)
    assert inputs.pop("past_key").shape == (2, 12, 0, 64)
    assert {name: array.tolist() for name, array in inputs.items()} == {
        "input_ids": [[1, 1, 1]] * 2,
        "attention_mask": [[1, 1, 1]] * 2,
        "token_type_ids": [[0, 0, 0]] * 2,
        "position_ids": [[0, 1, 2]] * 2,
        "use_cache_branch": [False],
        "lengths": [3, 3],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "due"),
    [
        (["embedder", "-b", 3], {"text_input": [3]}),
        (["chat", "--shape", "input_ids=9"], {"input_ids": [9], "sampling_parameters": [1]}),
        (["chat"], {"text_input": [1], "sampling_parameters": [1]}),
    ],
)
def test_a_hugging_face_model_gets_its_text_in_one_form(text_server, arguments, due):
    assert shapes(text_server.url("grpc"), *arguments, "--key", text_server.key) == due


def test_an_image_has_three_channels():
    images = specs(free=("FP32", [-1] * 4), first=("FP16", [-1, 3, -1, -1]), last=("UINT8", [1, -1, -1, 3]))
    inputs = complete_inputs(images, [], [], None, None)
    assert [array.shape for array in inputs.values()] == [(1, 3, 224, 224), (1, 3, 224, 224), (1, 224, 224, 3)]


@given(
    st.sampled_from(["x", "mask", "position_ids", "past", "type", "length"]),
    st.sampled_from(ElementType),
    st.lists(st.integers(-1, 3), max_size=4),
)
def test_a_made_up_input_fits_its_declaration(name, element, declared):
    (array,) = complete_inputs(specs(**{name: (element.name, declared)}), [], [], None, None).values()
    assert isinstance(array, np.ndarray)
    assert array.dtype == element.dtype
    assert all(wanted in (-1, size) for wanted, size in zip(declared, array.shape, strict=True))
