"""Models on a real server on each device. `make test-slow` runs this on the CPU, and `make test-gpu` on a GPU.

On a GPU it downloads nothing, and skips by name what needs onnxruntime-gpu or tritonclient where those are absent.
"""

import contextlib
import copy
import itertools
import re
import sys
import threading
import warnings
from collections import Counter
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from examples import export_resnet
from tensorpier import ElementType, OdlaStatus
from tests.ops.nn.conv.reference import assert_convolves, operands
from tests.support import onnx_models, torch_models
from tests.support.arrays import floats
from tests.support.devices import DEVICES, TORCH_DEVICES, require_onnx, runs_onnx
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

TENANTS = {"heavy": {"weight": 3}, "light": {}, "careless": {}, "root": {"admin": True}}
ENDLESS = np.int64(2**62)

GPUS = [device for device in DEVICES if device.startswith("nvidia")]
VOCABULARY = 100
# Relative errors against FP64, well above what each type's rounding gives in these models.
EXACT, TF32, COARSE = 2e-5, 5e-3, {"fp16": 5e-3, "bf16": 4e-2}

on_torch = pytest.mark.parametrize("device", TORCH_DEVICES)
on_gpus = pytest.mark.parametrize("device", GPUS)


class Encoder(nn.Module):
    """Embeds sentences of token ids. Padding changes nothing, since the mask leaves it out of the mean."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    def forward(self, ids, mask):
        mask = mask.unsqueeze(-1)
        return {"y": (self.layers(ids) * mask).sum(1) / mask.sum(1)}


def sentences(rows, length, seed=0):
    ids = np.random.default_rng([rows, length, seed]).integers(0, VOCABULARY, (rows, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def images(rows):
    return {"images": np.random.default_rng(rows).standard_normal((rows, 3, 224, 224), np.float32)}


@cache
def resnet():
    torch.manual_seed(0)
    return export_resnet.ResNet(18).eval() if GPUS else export_resnet.pretrained(18)


@cache
def in_fp64(architecture):
    return copy.deepcopy(resnet() if architecture == "resnet" else Encoder()).double()


def error_of(pier, model, inputs):
    """The relative error of the worst row of a served encoder's or ResNet's output."""
    (got,) = pier.infer(model, inputs).values()
    tensors = [torch.from_numpy(x.astype(np.float64) if x.dtype == np.float32 else x) for x in inputs.values()]
    with torch.no_grad():
        (due,) = in_fp64("resnet" if "resnet" in model else "encoder")(*tensors).values()
    assert (got.dtype, got.shape) == (np.float32, due.shape)
    return max(np.linalg.norm(got - due.numpy(), axis=1) / np.linalg.norm(due.numpy(), axis=1))


def save_onnx(path, module, inputs, output):
    """With torch's older exporter, which needs no other package."""
    free = {name: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for name, x in inputs.items()}
    names = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": free | {output: {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(map(torch.from_numpy, inputs.values())), path, dynamo=False, **names)


def add_model(folder, name, file, **parameters):
    (folder / name).mkdir()
    (folder / name / f"model{file.suffix}").symlink_to(file)
    lines = [f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}' for key, value in parameters.items()]
    (folder / name / "config.pbtxt").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, files = tmp_path_factory.mktemp("programs"), tmp_path_factory.mktemp("encoders")
    torch_models.write_collection(path)
    export_resnet.export(resnet(), path / "resnet.pt2")
    # Its rows are independent, but cannot be proved so.
    sums = torch_models.Function(lambda x: x.t().cumsum(0).t())
    torch_models.save(path / "declared/model.pt2", sums, torch.ones(2, 4))
    (path / "declared/config.pbtxt").write_text("max_batch_size: 8 dynamic_batching { }")
    example, free = map(torch.from_numpy, sentences(2, 5).values()), {0: Dim("batch"), 1: Dim("length")}
    encoders = {"encoder": torch_models.save(files / "model.pt2", Encoder(), *example, shapes=(free, free))}
    if all(map(runs_onnx, DEVICES)):
        encoders["onnx_encoder"] = files / "model.onnx"
        save_onnx(encoders["onnx_encoder"], Encoder(), sentences(2, 5), "y")
        save_onnx(path / "onnx_resnet.onnx", resnet(), images(2), "logits")
        for name in ("spin", "fill", "lookup", "detector"):
            onnx_models.save(getattr(onnx_models, name)(), path / f"onnx_{name}.onnx")
        onnx_models.save(onnx_models.scale(2), path / "onnx_double.onnx")
        onnx_models.save(onnx_models.identity(ElementType.BYTES), path / "onnx_text.onnx")
    for name, file in encoders.items():
        add_model(path, name, file, pad_inputs="ids=0, mask=0", trim_outputs="")
        for precision in COARSE:
            add_model(path, f"{name}_{precision}", file, precision=precision)
    return path


@pytest.fixture(scope="module")
def servers(folder, tmp_path_factory):
    def start(device):
        settings = {"models": folder, "device": device, "run_memory": "1GiB", "allow_anonymous": True}
        settings["model"] = [f"by_path={folder}/declared/model.pt2"]
        return running.enter_context(KeyedServer(tmp_path_factory.mktemp("config"), TENANTS, **settings))

    with contextlib.ExitStack() as running:
        yield cache(start)


@pytest.fixture(params=["", "onnx_"], ids=["pt2", "onnx"])
def kind(request, device):
    """What the names of one backend's models start with."""
    if request.param:
        require_onnx(device)
    return request.param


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


def is_ampere_or_later(device):
    return device in GPUS and torch.cuda.get_device_capability(int(device.partition(":")[2] or 0)) >= (8, 0)


def lines_about(server, model):
    return [line for line in server.log().splitlines() if f"'{model}'" in line]


def largest_batch(server, model):
    return max(int(batch["batch_size"]) for batch in server.statistics(model)["batch_stats"])


def test_by_default_a_model_is_as_exact_as_its_framework(server, pier, device, kind):
    errors = [error_of(pier, f"{kind}resnet", images(rows)) for rows in (1, 3)]
    assert any("requests are batched" in line for line in lines_about(server, f"{kind}resnet"))
    has_tf32 = is_ampere_or_later(device)
    assert EXACT < max(errors) < TF32 if has_tf32 else max(errors) < EXACT
    # torch keeps its products in FP32, and ONNX Runtime does not.
    assert error_of(pier, f"{kind}encoder", sentences(3, 16)) < (TF32 if has_tf32 and kind else EXACT)


@on_torch
def test_exact_fp32_turns_tf32_off(folder, device, kind):
    (file,) = folder.glob(f"{kind}resnet.*")
    with Server("--device", device, "--exact-fp32", f"--model=resnet={file}") as exact, exact.client("http") as pier:
        assert error_of(pier, "resnet", images(3)) < EXACT
        if device in GPUS:
            wait_until(lambda: error_of(pier, "resnet", images(1)) > EXACT or "a CUDA graph runs" in exact.log())
            assert error_of(pier, "resnet", images(1)) < EXACT


@on_torch
def test_a_device_op_keeps_exact_fp32_beside_a_model(pier, threads):
    inputs, served = operands((2, 64, 28, 28), (64, 64, 3, 3)), threads.submit(pier.infer, "resnet", images(16))
    for _ in range(5):
        assert_convolves(*pier.run_op("conv2d", inputs), inputs)
    served.result()


@on_torch
@pytest.mark.parametrize("precision", COARSE)
def test_precision_rounds_the_work_and_keeps_the_types(server, pier, device, kind, precision):
    model = f"{kind}encoder_{precision}"
    if device in GPUS or not kind:  # ONNX Runtime has no 16-bit kernels for x86, and runs the plain model there
        assert error_of(pier, model, sentences(3, 16)) > EXACT
        assert any(re.search(f"runs (with|in) {precision}", line, re.I) for line in lines_about(server, model))
    assert all(error_of(pier, model, sentences(rows, 9)) < COARSE[precision] for rows in (1, 5))


@pytest.mark.parametrize("device", DEVICES[-1:])
def test_the_resnet_example_compares_them(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["export_resnet.py", "--compare", server.url("grpc")])
    monkeypatch.setattr(export_resnet, "pretrained", lambda depth: resnet())
    export_resnet.main()
    assert float(capsys.readouterr().out.split()[-1]) < (2e-2 if GPUS else 1e-3)


def test_metadata_and_config_say_what_runs_a_model(server, device, door, pier, kind):
    pytest.importorskip("tritonclient")
    from tests.support.stock_client import StockClient

    stock = StockClient(server, door)
    if kind:
        provider = "CUDAExecutionProvider" if device in GPUS else "CPUExecutionProvider"
        model, platform, key, value = "onnx_double", "onnxruntime_onnx", "execution_provider", provider
    else:
        torch_device = device.replace("nvidia", "cuda").removeprefix("torch-")
        model, platform, key, value = "lookup", "pytorch_export", "torch_device", torch_device
    config = stock.document("get_model_config", model)
    config = config.get("config", config)
    assert (config["platform"], config["parameters"][key]["string_value"]) == (platform, value)
    assert stock.document("get_model_metadata", model)["platform"] == platform
    assert any(f"({platform}, {value})" in line for line in lines_about(server, model))


def test_a_programs_metadata_has_its_version_and_its_tensors(pier):
    metadata = pier.model_metadata("lookup")
    assert metadata["versions"] == ["3"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "INT64", "shape": [-1]}]
    assert metadata["outputs"] == [{"name": "output0", "datatype": "FP32", "shape": [-1, 4]}]


def test_batches_stay_within_the_exported_range(server, pier, threads):
    assert "axis 0 of input 'x' to be at most 6" in refusal(
        OdlaStatus.INVALID_PARAM, pier.infer, "mlp", {"x": floats(7, 4)}
    )
    requests = [floats(rows, 4) + index for index, rows in enumerate([1, 2, 3] * 10)]

    def largest_so_far():
        answers = threads.map(lambda x: pier.infer("mlp", {"x": x})["output0"], requests)
        for x, answer in zip(requests, list(answers), strict=True):
            np.testing.assert_allclose(answer, mlp_of(x), rtol=1e-4, atol=1e-5)
        return largest_batch(server, "mlp")

    wait_until(lambda: largest_so_far() > 3, seconds=20)
    assert largest_so_far() <= 6


def test_rows_that_are_not_proved_merge_only_if_declared(server, pier):
    for name, verdict in [("by_path", "run alone: node 't' (aten.t.default)"), ("declared", "are batched: its config")]:
        np.testing.assert_array_equal(pier.infer(name, {"x": floats(3, 4)})["output0"], floats(3, 4).cumsum(1))
        assert verdict in next(line for line in server.log().splitlines() if f"'{name}'" in line)


def test_an_index_out_of_range_is_the_senders_mistake(pier):
    message = refusal(OdlaStatus.INVALID_PARAM, pier.infer, "lookup", {"x": [10]})
    assert "input 'x'" in message
    assert "out of bounds" in message
    np.testing.assert_array_equal(pier.infer("lookup", {"x": [9]})["output0"], torch_models.TABLE[9:])


def test_an_onnx_index_out_of_range_is_refused_with_and_without_a_graph(server, pier, device):
    require_onnx(device)

    def check():
        assert "input 'ids'" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, "onnx_lookup", {"ids": [10]})
        np.testing.assert_array_equal(pier.infer("onnx_lookup", {"ids": [9]})["vectors"], onnx_models.TABLE[9:])

    def has_a_graph():
        return any("a CUDA graph runs" in line for line in lines_about(server, "onnx_lookup"))

    wait_until(lambda: check() or not device.startswith("nvidia") or has_a_graph())
    check()


@on_torch
@pytest.mark.parametrize("bad_id", [VOCABULARY, -VOCABULARY - 1, 2**40])
def test_a_bad_token_id_is_refused_and_its_batch_mates_are_answered(server, pier, threads, kind, bad_id):
    def send(number):
        inputs = sentences(1, 9 + number % 5, number)
        if number % 8 != 3:
            assert error_of(pier, model, inputs) < TF32
            return
        inputs["ids"][0, 2] = bad_id
        assert "'ids'" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, model, inputs)

    def shares_batches():
        before = server.statistics(model)
        list(threads.map(send, range(64)))
        rows, batches = (server.statistics(model)[key] - before[key] for key in ("inference_count", "execution_count"))
        return rows > batches

    model = f"{kind}encoder"
    for _ in range(4):  # on a GPU, the later rounds meet CUDA graphs
        wait_until(shares_batches)
    tensors = [
        {"name": name, "datatype": "INT64", "shape": [1, 1], "data": [value]}
        for name, value in (("ids", bad_id), ("mask", 1))
    ]
    assert server.http("POST", f"/v2/models/{model}/infer", {"inputs": tensors}, key=None).code == 400


def test_a_program_changes_neither_a_resident_input_nor_its_own_buffers(pier):
    x = floats(2**16, 4)  # large enough to be read in place
    with pier.put(x) as resident:
        for _ in range(6):
            np.testing.assert_array_equal(pier.infer("counting", {"x": resident})["output0"], 2 * x + 1)
        np.testing.assert_array_equal(resident.numpy(), x)


def test_kept_results_pass_between_both_kinds_of_model(pier, device):
    require_onnx(device)
    x = floats(2, 4)
    with pier.infer("onnx_double", {"x": x}, keep=True)["y"] as doubled:
        with pier.infer("mlp", {"x": doubled}, keep=True)["output0"] as scores:
            answer = pier.infer("onnx_double", {"x": scores})["y"]
        np.testing.assert_array_equal(doubled.numpy(), 2 * x)
    np.testing.assert_allclose(answer, 2 * mlp_of(2 * x), rtol=1e-4, atol=1e-5)


def test_a_timeout_stops_a_run(pier, kind):
    model, (name, output) = f"{kind}spin", ("steps", "count") if kind else ("x", "output0")
    for _ in range(2):  # one for each lane, so that the next could not run if they went on
        refusal(OdlaStatus.TIMEOUT, pier.infer, model, {name: ENDLESS}, timeout=0.2)
    assert pier.infer(model, {name: np.int64(5)}, timeout=10)[output] == 5


def test_running_out_of_memory_fails_only_the_request(pier):
    assert "out of memory" in refusal(OdlaStatus.MEM_ERROR, pier.infer, "fill", {"x": np.int64(2**45)})
    assert "run_memory" in refusal(OdlaStatus.MEM_ERROR, pier.infer, "products", {"x": floats(2**15)})
    assert pier.infer("fill", {"x": np.int64(7)})["output0"] == 7


def test_an_onnx_run_beyond_run_memory_fails_alone(pier, device):
    require_onnx(device)
    assert "run_memory" in refusal(OdlaStatus.MEM_ERROR, pier.infer, "onnx_fill", {"shape": [2**30]})
    assert pier.infer("onnx_fill", {"shape": [7]})["y"].shape == (7,)


@on_torch
def test_onnx_models_take_empty_results_and_strings_but_no_wrong_type(pier, device):
    require_onnx(device)
    assert pier.infer("onnx_detector", {"candidates": -1 - floats(1, 3, 6)})["findings"].shape == (0, 6)
    assert pier.infer("onnx_text", {"x": np.array([b"pier"], object)})["y"][0] == b"pier"
    half = floats(2, 2).astype(ml_dtypes.bfloat16)
    refusal(OdlaStatus.UNSUPPORTED_DATATYPE, pier.infer, "onnx_double", {"x": half})


@on_gpus
def test_a_few_cuda_graphs_serve_every_batch_size_and_length(server, pier, kind):
    def graphs(model):
        return [line for line in lines_about(server, model) if "a CUDA graph runs" in line]

    def send_all():
        """Whether no graph was added meanwhile."""
        before = len(graphs(model))
        assert all(error_of(pier, model, sentences(*shape)) < TF32 for shape in shapes)
        return len(graphs(model)) == before

    model, shapes = f"{kind}encoder", list(itertools.product(range(5, 9), range(33, 65, 3)))
    earlier = len(graphs(model))
    wait_until(lambda: send_all() and any("[[8, 64], [8, 64]]" in line for line in graphs(model)))
    assert len(graphs(model)) - earlier <= len(shapes) // 4
    wait_until(lambda: error_of(pier, f"{kind}resnet", images(1)) > TF32 or graphs(f"{kind}resnet"))
    assert error_of(pier, f"{kind}resnet", images(1)) < TF32
    assert not any(
        "has no CUDA graph" in line for name in (model, f"{kind}resnet") for line in lines_about(server, name)
    )


@on_gpus
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cudas_kernels_for_device_ops_pass_their_probes(server, pier, device, dtype):
    if not is_ampere_or_later(device):
        pytest.skip("needs FlashAttention, which starts with Ampere")
    ones = np.ones((2, 1024, 64), dtype)
    assert (pier.run_op("attention", [ones] * 5)[0] == 1).all()
    assert (pier.run_op("fully_connected", [ones, ones[0]])[0] == 64).all()
    assert (pier.run_op("swiglu", [ones, ones * dtype(32)])[0] == 32).all()
    assert "is not used for" not in server.log()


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
