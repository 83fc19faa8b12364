"""Every example, and the lines that the server and the README tell a newcomer to run."""

import json
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional

from tensorpier_server import example
from tensorpier_server.ops.user import exp
from tests.support.server import ROOT, Server


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def minilm():
    with Server("--model", "minilm=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx") as running:
        yield running


def test_quickstart(server, door):
    names, indices, error = run("examples/quickstart.py", server.url(door)).splitlines()
    assert (names, indices) == ("['orange', 'blue']", "[1 3]")
    assert error.startswith("INVALID_PARAM input 'rgb'")


def test_many_at_once(server, door):
    assert re.match(r"{'black': \d+, .*'grey': \d+, .*'white': \d+}", run("examples/many_at_once.py", server.url(door)))


def test_upload_and_keep():
    with Server() as server:  # it prints what its tenant holds, which on a shared server includes other tests' tensors
        lines = run("examples/upload_and_keep.py", server.url("grpc")).splitlines()
    assert lines[:3] == [f"a noisy copy of row {row} is nearest to row {row}" for row in (7, 42, 999)]
    assert lines[3] == "the server holds 4 MiB for us, and the models ['similarity']"


def next_logits(w, tokens, head_width):
    """A decoder layer in float64, over the whole sequence and with no cache."""

    def norm(x, name):
        return functional.rms_norm(x, w[name].shape, w[name], 1e-5)

    x = w["embedding"][tokens]
    q, k, v = ((norm(x, "first_norm") @ w[name]).unflatten(1, (-1, head_width)).transpose(0, 1) for name in "qkv")
    frequencies = 1 / 10000 ** (torch.arange(0, head_width, 2).double() / head_width)
    turns = torch.exp(1j * torch.arange(len(tokens))[:, None] * frequencies)
    q, k = (torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turns).flatten(-2) for each in (q, k))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + mixed.transpose(0, 1).flatten(1) @ w["out"]
    normed = norm(x, "second_norm")
    x = x + (functional.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]
    return norm(x[-1], "last_norm") @ w["logits"]


def test_decoder_layer(server_on, device):
    script = runpy.run_path(ROOT / "examples/decoder_layer.py")
    weights = {name: torch.tensor(array).double() for name, array in script["random_weights"]().items()}
    prompt, sampling, generated = script["PROMPT"], script["SAMPLING"], []
    for draw in script["DRAWS"]:
        logits = next_logits(weights, prompt + generated, script["HEAD_WIDTH"])
        shares, order = (logits / sampling["temperature"]).softmax(0).topk(sampling["topk"])
        generated.append(int(order[shares.cumsum(0) >= draw * min(shares.sum(), sampling["topp"])][0]))

    tokens, logit = run("examples/decoder_layer.py", server_on(device).url("grpc")).splitlines()
    assert tokens == f"{prompt} goes on with {generated}"
    assert float(logit.split()[-1]) == pytest.approx(logits[generated[-1]].item(), abs=1e-4)


def test_with_tritonclient(server):
    assert run("examples/with_tritonclient.py", server.address("grpc")) == "orange\n"


def test_the_example_model_is_the_one_that_its_script_builds(tmp_path):
    run("examples/build_colour_model.py", tmp_path / "built.onnx")
    assert (tmp_path / "built.onnx").read_bytes() == example.PATH.read_bytes()


@pytest.mark.parametrize(
    ("question", "word"), [("How do I make bread?", "dough"), ("Will I need an umbrella?", "rain is")]
)
def test_sentence_search(minilm, question, word):
    ranked = run("examples/sentence_search.py", question, "--url", minilm.url("grpc")).splitlines()
    assert len(ranked) == 3
    assert word in ranked[0]


def test_minilm_merged_equals_minilm_in_process(minilm, door, threads):
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    random = np.random.default_rng(0)
    requests = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in (random.integers(0, 30_000, (1, length)) for length in [16, 20] * 16)
    ]
    before = minilm.statistics("minilm")["execution_count"]
    with minilm.client(door) as pier:
        answers = list(threads.map(lambda inputs: pier.infer("minilm", inputs), requests))
    assert minilm.statistics("minilm")["execution_count"] - before < len(requests)
    for inputs, answer in zip(requests, answers, strict=True):
        np.testing.assert_allclose(answer["last_hidden_state"], session.run(None, inputs)[0], atol=1e-5)


@pytest.mark.slow
def test_minilm_padded_as_the_manual_says_or_sliced_equals_minilm_in_process(tmp_path, threads):
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    (tmp_path / "model.onnx").symlink_to(file)
    (tmp_path / "config.pbtxt").write_text(re.search(r"parameters {.*", (ROOT / "docs/sharing.md").read_text())[0])
    random = np.random.default_rng(0)
    small, large = [(1, length) for length in range(17, 33)], [(16, 128)]
    with Server(f"--model=minilm={tmp_path}") as server:
        session, runs = onnxruntime.InferenceSession(file), []
        for name, shapes in (("one", small), ("another", large)):
            every_ids = [random.integers(0, 30_000, shape) for shape in shapes]
            requests = [
                {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in every_ids
            ]
            with server.client("grpc", name=name) as pier:
                answers = list(threads.map(partial(pier.infer, "minilm"), requests))
            runs.append(server.statistics("minilm")["execution_count"] - sum(runs))
            for inputs, answer in zip(requests, answers, strict=True):
                np.testing.assert_allclose(answer["last_hidden_state"], session.run(None, inputs)[0], atol=1e-5)
    assert (runs[0] < len(small), runs[1] > 1) == (True, True)


def first_output_of_curl(text, server):
    line = re.search(r"curl .*", text)[0].replace("127.0.0.1:8000", server.address("http"))
    return json.loads(subprocess.run(line, shell=True, check=True, capture_output=True).stdout)["outputs"][0]["data"]


def test_the_printed_curl_lines_work(server, minilm):
    assert first_output_of_curl(server.log(), server) == ["orange"]
    assert first_output_of_curl(minilm.log(), minilm) == [9, 7]


def test_the_readmes_snippets_work(server):
    readme = (ROOT / "README.md").read_text()
    assert first_output_of_curl(readme, server) == ["orange"]
    program = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert "orange" in run("-c", program.replace("localhost:8001", server.address("grpc")))


def test_the_snippets_on_computations_work(server):
    page = (ROOT / "docs/computations.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert "orange" in run("-c", program.replace("localhost:8001", server.address("grpc")))
    command = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("127.0.0.1:8000", server.address("http"))
    created = json.loads(subprocess.run(command, shell=True, check=True, capture_output=True).stdout)
    with server.client("http") as pier:
        assert pier.infer(created["id"], {"rgb": [[20, 150, 250]]})["name"].tolist() == [b"orange"]
    assert server.http("DELETE", f"/v1/computations/{created['id']}").code == 200


def test_the_manuals_executor_snippet_works():
    program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ops.md").read_text(), re.DOTALL)[-1]
    assert run("-c", program) == "[1 2] [(2,), (2,)] [dtype('float32'), dtype('int32')]\n"


def test_the_guide_to_user_ops_shows_the_sample_as_it_is():
    assert Path(exp.__file__).read_text() in (ROOT / "docs/user-ops.md").read_text()
