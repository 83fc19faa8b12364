"""Models on a real server on each device. `make test-slow` runs this on the CPU, and `make test-gpu` on a GPU."""

import contextlib
import itertools
import sys
import threading
from collections import Counter
from functools import cache

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download

from examples import export_resnet
from tensorpier import ElementType, OdlaStatus
from tests.support import onnx_models, torch_models
from tests.support.arrays import floats
from tests.support.devices import DEVICES, TORCH_DEVICES
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.server import wait_until
from tests.support.stock_client import StockClient

pytestmark = pytest.mark.slow

MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
TENANTS = {"heavy": {"weight": 3}, "light": {}, "careless": {}, "root": {"admin": True}}
ENDLESS = np.int64(2**62)

on_torch = pytest.mark.parametrize("device", TORCH_DEVICES)
on_gpus = pytest.mark.parametrize("device", [device for device in DEVICES if device.startswith("nvidia")])


@pytest.fixture(scope="module")
def resnet():
    return export_resnet.pretrained(18)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, resnet):
    path = tmp_path_factory.mktemp("programs")
    torch_models.write_collection(path)
    export_resnet.export(resnet, path / "resnet.pt2")
    # Its rows are independent, but cannot be proved so.
    sums = torch_models.Function(lambda x: x.t().cumsum(0).t())
    torch_models.save(path / "declared/model.pt2", sums, torch.ones(2, 4))
    (path / "declared/config.pbtxt").write_text("max_batch_size: 8 dynamic_batching { }")
    (path / "minilm.onnx").symlink_to(hf_hub_download(*MINILM))
    for name in ("spin", "fill", "detector"):
        onnx_models.save(getattr(onnx_models, name)(), path / f"onnx_{name}.onnx")
    onnx_models.save(onnx_models.scale(2), path / "onnx_double.onnx")
    onnx_models.save(onnx_models.identity(ElementType.BYTES), path / "onnx_text.onnx")
    return path


@pytest.fixture(scope="module")
def servers(folder, tmp_path_factory):
    def start(device):
        settings = {"models": folder, "device": device, "run_memory": "1GiB", "allow_anonymous": True}
        settings["model"] = [f"by_path={folder}/declared/model.pt2"]
        return running.enter_context(KeyedServer(tmp_path_factory.mktemp("config"), TENANTS, **settings))

    with contextlib.ExitStack() as running:
        yield cache(start)


@pytest.fixture
def server(servers, device):
    return servers(device)


@pytest.fixture
def pier(server):
    """Its test must cost no restart."""
    restarts = server.status()["worker_restarts"]
    with server.tenant("root", "http") as client:
        yield client
    assert server.status()["worker_restarts"] == restarts


def mlp_of(x):
    return torch_models.mlp()(torch.from_numpy(x)).detach().numpy()


def test_resnet_gives_the_in_process_answer(pier, resnet, server):
    for rows in (1, 3):
        images = torch.randn(rows, 3, 224, 224, generator=torch.Generator().manual_seed(rows))
        served = pier.infer("resnet", {"images": images})["logits"]
        np.testing.assert_allclose(served, resnet(images)["logits"].detach(), atol=1e-3)
    assert "requests are batched" in next(line for line in server.log().splitlines() if "'resnet'" in line)


@pytest.mark.parametrize("device", DEVICES[-1:])
def test_the_resnet_example_compares_them(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["export_resnet.py", "--compare", server.url("grpc")])
    export_resnet.main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


def test_metadata_and_config_say_what_runs_a_model(server, device, door, pier):
    stock = StockClient(server, door)
    provider = "CUDAExecutionProvider" if device.startswith("nvidia") else "CPUExecutionProvider"
    torch_device = device.replace("nvidia", "cuda").removeprefix("torch-")
    for model, platform, key, value in [
        ("lookup", "pytorch_export", "torch_device", torch_device),
        ("onnx_double", "onnxruntime_onnx", "execution_provider", provider),
    ]:
        config = stock.document("get_model_config", model)
        config = config.get("config", config)
        assert (config["platform"], config["parameters"][key]["string_value"]) == (platform, value)
        assert stock.document("get_model_metadata", model)["platform"] == platform
        assert any(f"'{model}'" in line and f"({platform}, {value})" in line for line in server.log().splitlines())
    metadata = pier.model_metadata("lookup")
    assert metadata["versions"] == ["3"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "INT64", "shape": [-1]}]
    assert metadata["outputs"] == [{"name": "output0", "datatype": "FP32", "shape": [-1, 4]}]


def test_merged_runs_stay_within_the_exported_range(server, pier, threads):
    assert "axis 0 of input 'x' to be at most 6" in refusal(
        OdlaStatus.INVALID_PARAM, pier.infer, "mlp", {"x": floats(7, 4)}
    )
    requests = [floats(rows, 4) + index for index, rows in enumerate([1, 2, 3] * 10)]

    def largest_run():
        answers = threads.map(lambda x: pier.infer("mlp", {"x": x})["output0"], requests)
        for x, answer in zip(requests, list(answers), strict=True):
            np.testing.assert_allclose(answer, mlp_of(x), rtol=1e-4, atol=1e-5)
        return max(int(batch["batch_size"]) for batch in server.statistics("mlp")["batch_stats"])

    wait_until(lambda: largest_run() > 3, seconds=20)
    assert largest_run() <= 6


def test_rows_that_are_not_proved_merge_only_if_declared(server, pier):
    for name, verdict in [("by_path", "run alone: node 't' (aten.t.default)"), ("declared", "are batched: its config")]:
        np.testing.assert_array_equal(pier.infer(name, {"x": floats(3, 4)})["output0"], floats(3, 4).cumsum(1))
        assert verdict in next(line for line in server.log().splitlines() if f"'{name}'" in line)


@pytest.mark.parametrize("device", [device for device in DEVICES if "cpu" in device])
def test_an_index_out_of_range_is_the_senders_mistake(pier):
    message = refusal(OdlaStatus.INVALID_PARAM, pier.infer, "lookup", {"x": [10]})
    assert "input 'x'" in message
    assert "out of bounds" in message
    np.testing.assert_array_equal(pier.infer("lookup", {"x": [9]})["output0"], torch_models.TABLE[9:])


def test_a_program_changes_neither_a_resident_input_nor_its_own_buffers(pier):
    x = floats(2**16, 4)  # large enough to be read in place
    with pier.put(x) as resident:
        for _ in range(6):
            np.testing.assert_array_equal(pier.infer("counting", {"x": resident})["output0"], 2 * x + 1)
        np.testing.assert_array_equal(resident.numpy(), x)


def test_kept_results_pass_between_both_kinds_of_model(pier):
    x = floats(2, 4)
    with pier.infer("onnx_double", {"x": x}, keep=True)["y"] as doubled:
        with pier.infer("mlp", {"x": doubled}, keep=True)["output0"] as scores:
            answer = pier.infer("onnx_double", {"x": scores})["y"]
        np.testing.assert_array_equal(doubled.numpy(), 2 * x)
    np.testing.assert_allclose(answer, 2 * mlp_of(2 * x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("model", "name", "output"), [("spin", "x", "output0"), ("onnx_spin", "steps", "count")])
def test_a_timeout_stops_a_run(pier, model, name, output):
    for _ in range(2):  # one for each lane, so that the next could not run if they went on
        refusal(OdlaStatus.TIMEOUT, pier.infer, model, {name: ENDLESS}, timeout=0.2)
    assert pier.infer(model, {name: np.int64(5)}, timeout=10)[output] == 5


def test_running_out_of_memory_fails_only_the_request(pier):
    assert "out of memory" in refusal(OdlaStatus.MEM_ERROR, pier.infer, "fill", {"x": np.int64(2**45)})
    assert "run_memory" in refusal(OdlaStatus.MEM_ERROR, pier.infer, "products", {"x": floats(2**15)})
    assert "run_memory" in refusal(OdlaStatus.MEM_ERROR, pier.infer, "onnx_fill", {"shape": [2**30]})
    assert pier.infer("fill", {"x": np.int64(7)})["output0"] == 7
    assert pier.infer("onnx_fill", {"shape": [7]})["y"].shape == (7,)


@on_torch
def test_onnx_models_give_the_in_process_answer(pier):
    ids = np.random.default_rng(0).integers(0, 30_000, (3, 16))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (due,) = onnxruntime.InferenceSession(hf_hub_download(*MINILM), providers=["CPUExecutionProvider"]).run(
        None, inputs
    )
    np.testing.assert_allclose(pier.infer("minilm", inputs)["last_hidden_state"], due, atol=1e-3)
    assert pier.infer("onnx_detector", {"candidates": -1 - floats(1, 3, 6)})["findings"].shape == (0, 6)
    assert pier.infer("onnx_text", {"x": np.array([b"pier"], object)})["y"][0] == b"pier"
    half = floats(2, 2).astype(ml_dtypes.bfloat16)
    refusal(OdlaStatus.UNSUPPORTED_DATATYPE, pier.infer, "onnx_double", {"x": half})


@on_gpus
def test_a_cuda_graph_is_captured_and_gives_each_request_its_answer(server, pier):
    for step in range(20):
        x = floats(5, 4) + step
        np.testing.assert_allclose(pier.infer("mlp", {"x": x})["output0"], mlp_of(x), rtol=1e-4, atol=1e-5)
    for _ in range(10):
        pier.infer("resnet", {"images": np.zeros((1, 3, 224, 224), np.float32)})
    wait_until(lambda: "a CUDA graph runs inputs of [[1, 3, 224, 224]]" in server.log())
    assert "has no CUDA graph" not in server.log()


@on_torch
def test_weights_of_3_and_1_divide_the_devices_time(server, pier, threads):
    def seconds_for(x):
        before = usage_of("root")
        pier.infer("products", {"x": x})
        return usage_of("root") - before

    def usage_of(tenant):
        return next(each["device_seconds"] for each in pier.usage() if each["tenant"] == tenant)

    def keep_calling(tenant):
        with server.tenant(tenant, "http") as client:
            for _ in range(1000):
                if done.is_set():
                    return
                client.infer("products", {"x": x})
                answers[tenant] += 1

    # The device, and not the callers, must be what is scarce.
    candidates = (np.full(int(64 * 1.3**step), 0.01, np.float32) for step in itertools.count())
    x = next(x for x in candidates if all(seconds_for(x) > 0.01 for _ in range(3)))
    answers, done = Counter(), threading.Event()
    callers = [threads.submit(keep_calling, tenant) for tenant in ("heavy", "light") * 6]
    try:
        wait_until(lambda: answers["heavy"] > 6 and answers["light"] > 6)
        counted, charged = answers.copy(), {tenant: usage_of(tenant) for tenant in answers}
        wait_until(lambda: answers.total() > counted.total() + 160)
        counted, charged = answers - counted, {tenant: usage_of(tenant) - charged[tenant] for tenant in charged}
    finally:
        done.set()
    for caller in callers:
        caller.result()
    assert charged["heavy"] / sum(charged.values()) == pytest.approx(0.75, abs=0.07)
    assert counted["heavy"] / counted.total() == pytest.approx(0.75, abs=0.1)


@on_torch
def test_a_device_assert_costs_only_its_sender(server, threads):
    def bystander():
        with server.tenant("light", "http") as client:
            for step in range(5000):
                x = floats(2, 4) + step % 7
                np.testing.assert_array_equal(client.infer("checked", {"x": x}, timeout=120)["output0"], x + 1)
                if done.wait(0.01):
                    return

    restarts, done = server.status()["worker_restarts"], threading.Event()
    with server.tenant("heavy") as owner, server.tenant("careless") as careless, owner.put(floats(2, 4)) as resident:
        owner.infer("checked", {"x": resident})
        bystanders = [threads.submit(bystander) for _ in range(2)]
        try:
            refusal(OdlaStatus.PARTITION_RESET, careless.infer, "checked", {"x": -1 - floats(2, 4)}, timeout=240)
        finally:
            done.set()
        for each in bystanders:
            each.result()
        np.testing.assert_array_equal(owner.infer("checked", {"x": resident})["output0"], floats(2, 4) + 1)
        assert usage(owner)["failures"] == 0
        # Those that were still coming back at the second death are not blamed for it.
        assert owner.infer("resnet", {"images": np.zeros((1, 3, 224, 224), np.float32)})["logits"].shape == (1, 1000)
    assert server.status()["worker_restarts"] == restarts + 2
    assert "fatal device error" in server.log()
