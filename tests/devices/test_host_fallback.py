"""`--device auto` on an accelerator that the installed ONNX Runtime was not built for."""

import signal
from pathlib import Path

import numpy as np
import pytest

from tensorpier import OdlaError
from tensorpier_server.devices.discovery import host_memory
from tests.devices.stand_ins import Machine
from tests.support import onnx_models
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

CARD, MIB = "ascend:0", 2**20
X = np.arange(4, dtype=np.float32).reshape(2, 2)
TWICE = """platform: "ensemble" input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, -1] }
ensemble_scheduling { step [
  { model_name: "double" input_map { key: "x" value: "x" } output_map { key: "y" value: "half" } },
  { model_name: "double" input_map { key: "x" value: "half" } output_map { key: "y" value: "y" } } ] }"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    stand_in = Path(__file__).with_name("npu_on_the_cpu.py").read_text()
    return Machine(tmp_path_factory.mktemp("machine")).module("torch_npu", stand_in)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in [("double", onnx_models.scale(2)), ("spin", onnx_models.spin())]:
        onnx_models.save(model, folder / f"{name}.onnx")
    (folder / "twice").mkdir()
    (folder / "twice/config.pbtxt").write_text(TWICE)
    (folder / "server.toml").touch()
    return folder


@pytest.fixture(scope="module")
def server(machine, folder):
    flags = ["--example", "--models", folder, "--config", folder / "server.toml", "--no-short-lane"]
    with Server(*flags, env=machine.env) as running:
        yield running


@pytest.fixture
def pier(server):
    with server.client("http") as client:
        yield client


def workers(server):
    return {worker["name"]: worker for worker in server.http("GET", "/v1/overview").json()["devices"]}


def test_the_example_is_served_and_the_banner_says_where(server, pier):
    banner = server.log().partition(" is ready\n")[2]
    assert f"device  {CARD}" in banner
    assert f"ONNX models run on the host worker's CPU: {CARD} needs ONNX Runtime's CANNExecutionProvider" in banner
    assert "failed" not in banner
    before = workers(server)
    assert pier.infer("colours", {"rgb": [[250, 150, 20]]})["name"] == [b"orange"]
    after = workers(server)
    assert [name for name in after if after[name]["device_seconds"] > before[name]["device_seconds"]] == ["host"]


def test_requests_are_batched_and_do_not_hold_the_card(server, pier, threads):
    before = server.statistics("double")["execution_count"]
    with server.device_held():
        np.testing.assert_array_equal(pier.run_op("gemm", [X, X])[0], X @ X)
        results = [threads.submit(pier.infer, "double", {"x": X + number}) for number in range(4)]
        server.wait_for_queue(4)
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result.result()["y"], 2 * (X + number))
    assert server.statistics("double")["execution_count"] - before < 4


def test_resident_tensors_cross_between_the_card_and_the_host(pier):
    (on_the_card,) = pier.run_op("gemm", [X, X], keep=True)
    with on_the_card, pier.put(X) as put, pier.infer("double", {"x": on_the_card}, keep=True)["y"] as kept:
        np.testing.assert_array_equal(pier.infer("double", {"x": put})["y"], 2 * X)
        np.testing.assert_array_equal(pier.run_op("gemm", [kept, put])[0], 2 * X @ X @ X)


def test_onnx_ops_run_on_the_host_too(pier):
    def build(graph):
        (square,) = graph.run_op("gemm", [graph.argument("x", np.float32, (2, 2)), X])
        return {"y": graph.run_op("gemm", [graph.run_op("onnx.Neg", [square])[0], X])[0]}

    (on_the_card,) = pier.run_op("gemm", [X, X], keep=True)
    with on_the_card, pier.run_op("onnx.Add", [on_the_card, X], keep=True)[0] as kept, pier.computation(build) as made:
        np.testing.assert_array_equal(made.run({"x": kept})["y"], -(X @ X + X) @ X @ X)


def test_computations_and_ensembles_mix_the_two(pier):
    def build(graph):
        (square,) = graph.run_op("gemm", [graph.argument("x", np.float32, (2, 2)), X])
        constant = graph.infer("double", {"x": X})["y"]
        return {"y": graph.run_op("gemm", [graph.infer("twice", {"x": square})["y"], constant])[0]}

    with pier.computation(build) as computation:
        np.testing.assert_array_equal(computation.run({"x": X})["y"], 8 * X @ X @ X)


def test_uploads_load_and_count_against_the_hosts_memory(server, pier, tmp_path):
    onnx_models.save(onnx_models.weighty(4, 7), tmp_path / "table.onnx")
    before = workers(server)
    name = pier.upload(tmp_path / "table.onnx", progress=False)
    assert pier.infer(name, {"ids": [3]})["y"] == [7]
    after = workers(server)
    assert {each: (after[each]["memory_used"] - before[each]["memory_used"]) // MIB for each in after} == {
        CARD: 0,
        "host": 4,
    }
    assert after["host"]["memory_budget"] == host_memory() // 2
    pier.unload(name)


@pytest.mark.parametrize(("device_memory", "expected"), [(MIB, MIB), (2**50, host_memory() // 2)])
def test_device_memory_only_lowers_the_hosts_budget(server, folder, device_memory, expected):
    (folder / "server.toml").write_text(f"device_memory = {device_memory}")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: workers(server)[CARD]["memory_budget"] == device_memory)
    assert workers(server)["host"]["memory_budget"] == expected


@pytest.mark.parametrize("worker", ["host", CARD])
def test_models_and_kept_results_outlast_either_worker(server, pier, worker):
    with pier.infer("double", {"x": X}, keep=True)["y"] as kept:
        server.kill_worker(worker)
        np.testing.assert_array_equal(pier.infer("double", {"x": kept})["y"], 4 * X)
    wait_until(lambda: server.http("GET", "/v2/models/double/ready").code == 200)


def test_a_named_device_never_falls_back(machine):
    with Server("--example", "--device", CARD, env=machine.env) as server, server.client("http") as pier:
        assert "host worker's CPU" not in server.log()
        with pytest.raises(OdlaError, match="needs ONNX Runtime's CANNExecutionProvider"):
            pier.infer("colours", {"rgb": [[0, 0, 0]]})


def test_a_program_that_replaces_an_onnx_model_moves_to_the_card(server, pier, folder):
    import torch

    from tests.support import torch_models

    def where():
        parameters = server.http("GET", "/v2/models/moving/config").json()["parameters"]
        return [each["string_value"] for each in parameters.values()], workers(server)["host"]["memory_used"] - before

    before = workers(server)["host"]["memory_used"]
    onnx_models.save(onnx_models.scale(2), file := folder / "moving.onnx")
    pier.load("moving")
    assert where() == (["CPUExecutionProvider"], file.stat().st_size)
    file.unlink()
    torch_models.save(folder / "moving.pt2", torch.nn.ReLU(), torch.ones(2, 2))
    pier.load("moving")
    assert where() == (["npu:0"], 0)
