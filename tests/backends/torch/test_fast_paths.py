"""Channels last, reduced precision and CUDA graphs on real programs. A fake recorder stands in for CUDA."""

import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tensorpier import OdlaStatus
from tensorpier_server.backends import background
from tensorpier_server.backends.cuda_graphs import RECURRENCES
from tensorpier_server.backends.torch import checkpoints, effects, fast_paths, runner
from tensorpier_server.backends.torch.archive import read_program
from tensorpier_server.spec.runners import Interrupt
from tests.support.fake_graphs import FakeRecorder
from tests.support.keyed_server import refusal
from tests.support.torch_models import PLAIN_CPU, ROWS, TORCH_CPU, Encoder, Function, Loaded, mlp, save, texts

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # within torch

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Encoder().saved(tmp_path_factory.mktemp("encoder") / "model.pt2")


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setitem(fast_paths.RECORDERS, "cpu", FakeRecorder)


def error_of(got, due):
    return ((torch.as_tensor(got) - due).norm() / due.norm()).item()


def weight_types(loaded):
    return [each.dtype for each in loaded.forms.eager.arguments if isinstance(each, torch.Tensor)]


def convolving(after):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 4, 1))
    return Function(lambda x, layers: after(layers(x)), layers=layers).eval()


@pytest.mark.parametrize(("precision", "least", "most"), [(None, 0, 1e-5), ("bf16", 1e-4, 0.03)])
def test_convolutions_run_channels_last_with_the_exported_layout_outside(path, precision, least, most):
    module, x = convolving(lambda y: (y.view(y.shape[0], -1), y)), torch.randn(3, 3, 6, 6)
    loaded = Loaded(save(path, module, x), TORCH_CPU, precision=precision)
    assert loaded.forms.eager.rewrites == (True, precision)
    assert loaded.forms.eager.arguments[0].stride(1) == 1
    for got, due in zip(loaded({"x": x}).values(), module(x), strict=True):
        assert (got.dtype, got.is_contiguous()) == (torch.float32, True)
        assert least <= error_of(got, due) < most


def test_a_layout_that_changes_the_result_is_not_used(path, caplog, monkeypatch):
    def through_a_view(y):
        y.view(-1).add_(5)
        return y

    monkeypatch.setattr(effects, "writes_depend_on_strides", lambda module: False)
    module, x = convolving(through_a_view), torch.randn(3, 3, 6, 6)
    loaded = Loaded(save(path, module, x), TORCH_CPU)
    assert "runs without channels last, which failed the self-check" in caplog.text
    torch.testing.assert_close(loaded({"x": x})["output0"], module(x))


@pytest.mark.parametrize("device", [PLAIN_CPU, TORCH_CPU], ids=["cpu", "torch-cpu"])
@pytest.mark.parametrize(("precision", "dtype", "most"), [("fp16", torch.half, 3e-3), ("bf16", torch.bfloat16, 3e-2)])
def test_precision_rounds_inside_and_keeps_the_types_outside(encoder, device, precision, dtype, most):
    loaded, inputs = Loaded(encoder, device, precision=precision), texts(3, 11)
    outputs = loaded(inputs if device.on_torch else {name: each.numpy() for name, each in inputs.items()})
    assert weight_types(loaded).count(dtype) == 4  # those of the two linear layers
    for name, due in Encoder()(**inputs).items():
        assert torch.as_tensor(outputs[name]).dtype is torch.float32
        assert most / 100 < error_of(outputs[name], due) < most


MASKINGS = {
    "added": lambda q, keep: ((q @ q.mT) + (1.0 - keep.float()) * LOWEST).softmax(-1) @ q,
    "filled": lambda q, keep: (q @ q.mT).masked_fill(~keep, LOWEST).softmax(-1) @ q,
    "filled in place": lambda q, keep: (q @ q.mT).masked_fill_(~keep, -1e9).softmax(-1) @ q,
    "chosen": lambda q, keep: torch.where(keep, q @ q.mT, LOWEST).softmax(-1) @ q,
    "in baddbmm": lambda q, keep: torch.baddbmm(~keep * LOWEST, q, q.mT).softmax(-1) @ q,
    "in fused attention": lambda q, keep: functional.scaled_dot_product_attention(q, q, q, ~keep * LOWEST),
}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("how", MASKINGS)
def test_masks_of_the_lowest_float_survive_reduced_precision(path, how, precision):
    torch.manual_seed(0)
    module = Function(lambda x, layer: MASKINGS[how](layer(x), x[:, None, :, 0] > 0.05), layer=nn.Linear(4, 4))
    x = torch.rand(3, 5, 4)
    x[0, 2:, 0] = x[1, :, 0] = 0  # the second row is masked entirely
    loaded = Loaded(save(path, module, x), TORCH_CPU, precision=precision)
    assert loaded.forms.eager.rewrites.precision == precision
    assert error_of(loaded({"x": x})["output0"], module(x)) < 0.05


def test_a_precision_that_overflows_is_not_used(path, caplog):
    module, x = Function(lambda x, layer: layer(x * 1e6), layer=nn.Linear(4, 4)), torch.ones(2, 4)
    loaded = Loaded(save(path, module, x), TORCH_CPU, precision="fp16")
    assert "runs without fp16, which failed the self-check: output 'output0' overflows" in caplog.text
    torch.testing.assert_close(loaded({"x": x})["output0"], module(x))


def test_weights_are_cast_once_within_blocks_but_not_where_fp32_is_needed(path):
    def forward(x, inner, tied, exact):
        with torch.no_grad():
            x = x @ inner.t() @ tied + tied[0]
        with torch.autocast("cpu", enabled=False):
            return x.float() @ exact

    module = Function(forward, inner=torch.rand(4, 4), tied=torch.rand(4, 4), exact=torch.rand(4, 4))
    loaded = Loaded(save(path, module, torch.ones(2, 4)), TORCH_CPU, precision="bf16")
    assert weight_types(loaded) == [torch.bfloat16, torch.float32, torch.float32]


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: x[x > 0], "reads values"),
        (lambda x: x * x.sum().long().item(), "reads values"),
        (lambda x: (x + 1).index_put_((x > 0,), x[0, 0]), "reads values"),
        (lambda x: x.masked_fill(x > 0, x[0, 0]), "reads values"),
        (lambda x: torch.linalg.inv(x.T @ x), "reads values"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "control flow"),
        (lambda x: x + torch.rand_like(x), "random"),
    ],
)
def test_programs_that_are_never_captured(path, function, phrase):
    program = read_program(save(path, Function(function), torch.ones(2, 4)), "cpu")
    assert phrase in effects.why_not_replayable(program.exported.graph_module)


def test_a_program_that_a_zero_could_crash_is_not_compiled(path, caplog):
    loaded = Loaded(save(path, Function(lambda x: (x + 7) // x), torch.ones(2, 4, dtype=torch.int64)), compile=True)
    assert "is not compiled: node 'floor_divide' divides by integers" in caplog.text
    assert "ZeroDivision" in refusal(OdlaStatus.INVALID_PARAM, loaded, {"x": torch.zeros(1, 4).long().numpy()})


@pytest.mark.parametrize("switched_on", [True, False])
def test_graphs_serve_mixed_lengths_and_refuse_a_bad_id(encoder, graphs, caplog, switched_on):
    caplog.set_level(logging.INFO, "tensorpier_server")
    options = {"rows_declared": True, "pad_inputs": "ids, mask", "cuda_graphs": switched_on}
    loaded, module = Loaded(encoder, TORCH_CPU, **options), Encoder()
    for rows, length in [(5, 13), (6, 16), (5, 2), (3, 37), (3, 40), (3, 33)] * 2:
        inputs = texts(rows, length)
        torch.testing.assert_close(loaded(inputs), module(**inputs))
        background.wait()
    # The export allows 40 tokens at most.
    captured = [f"a CUDA graph runs inputs of {[shape] * 2}" in caplog.text for shape in ([6, 16], [3, 40])]
    assert captured == [switched_on] * 2
    bad = texts(5, 13)
    bad["ids"][4, 12] = Encoder.WORDS
    assert "input 'ids' gives an index" in refusal(OdlaStatus.INVALID_PARAM, loaded, bad)


def test_a_graph_starts_each_run_from_the_exported_state(path, graphs):
    module = Function(lambda x, calls, drop: drop(x.mul_(2) + calls.add_(1)), calls=torch.zeros(1), drop=nn.Dropout())
    loaded = Loaded(save(path, module.eval(), torch.ones(2, 4)), TORCH_CPU)
    outputs = []
    for step in range(2 * RECURRENCES):
        outputs.append(loaded({"x": torch.full((1, 4), float(step))})["output0"])
        background.wait()
    assert [output[0, 0] for output in outputs] == [2 * step + 1 for step in range(2 * RECURRENCES)]
    assert loaded.forms.graphs.run({"x": torch.ones(1, 4)}, ()) is not None


def test_graphs_make_way_for_a_run_that_is_out_of_memory(path, graphs, monkeypatch):
    loaded, x = Loaded(save(path, mlp(), torch.ones(2, 4)), TORCH_CPU), torch.ones(30, 4)
    for _ in range(RECURRENCES):
        loaded({"x": x[:1]})
    background.wait()

    def reach(progress, position):
        if loaded.forms.graphs._pool.graphs:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(checkpoints.Progress, "reach", reach)
    torch.testing.assert_close(loaded({"x": x})["output0"], mlp()(x))
    assert loaded.forms.graphs.run({"x": x[:1]}, ()) is None


def test_on_an_accelerator_only_a_long_run_waits_for_the_device(path, monkeypatch):
    waits = []
    monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda event: waits.append(event))
    monkeypatch.setattr(runner, "LONG_RUN_BYTES", 1024)
    module = Function(lambda x: sum(x * step for step in range(40)))
    loaded = Loaded(save(path, module, torch.ones(2, 4), shapes=(ROWS,)), TORCH_CPU._replace(kind="nvidia"))
    loaded({"x": torch.ones(63, 4)})
    assert not waits
    loaded({"x": torch.ones(64, 4)})
    assert waits
    refusal(OdlaStatus.TIMEOUT, loaded, {"x": torch.ones(1, 4)}, Interrupt(requested=True))


def test_probes_keep_to_the_exported_ranges(path):
    shapes = ({0: Dim("rows", min=5, max=9), 1: 2 * Dim("half", max=3)},)
    module = Function(lambda x, layer: layer(x), layer=nn.Linear(4, 4))
    loaded = Loaded(save(path, module, torch.ones(6, 6, 4), shapes=shapes), precision="bf16")
    assert loaded.forms.eager.rewrites.precision == "bf16"


def _clamps_through_a_view(x, conv):
    y = conv(x)
    y.view(len(y), -1).clamp_(-2, 2)
    return y


def _clamps_under_a_view(x, conv):
    flat = (y := conv(x)).flatten(1)
    y.clamp_(-2, 2)
    return flat


@pytest.mark.parametrize("function", [_clamps_through_a_view, _clamps_under_a_view])
def test_a_write_that_no_probe_shows_still_reaches_a_view(function, tmp_path):
    module, x = Function(function, conv=torch.nn.Conv2d(3, 4, 1).requires_grad_(False)), torch.ones(2, 3, 4, 4)
    loaded = Loaded(save(tmp_path / "model.pt2", module, x, shapes=None))
    np.testing.assert_allclose(loaded({"x": 1000 * x.numpy()})["output0"], module(1000 * x), atol=1e-3)


def test_precision_does_not_round_positions(tmp_path):
    def rotary(x, frequencies, linear):
        return linear(x) + (torch.arange(x.shape[0]).float()[:, None] @ frequencies).cos()

    module = Function(rotary, frequencies=torch.linspace(0.1, 1, 8)[None], linear=torch.nn.Linear(8, 8))
    loaded, x = Loaded(save(tmp_path / "model.pt2", module, torch.ones(4, 8)), precision="bf16"), torch.ones(2000, 8)
    assert loaded.forms.eager.rewrites.precision == "bf16"
    np.testing.assert_allclose(loaded({"x": x.numpy()})["output0"], module(x).detach(), atol=0.05)
