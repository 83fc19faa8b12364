"""The kernel and the graphs on a CPU. `test_kernel.py` runs these tests, as triton must be imported to interpret."""

from functools import partial

import pytest
import torch

from tensorpier_server.backends.transformers.decoding import fast_paths, graphs, kernel, kernel_check, tiled_plan
from tensorpier_server.backends.transformers.decoding.attention import Layer, Scoring
from tensorpier_server.spec.text import Piece
from tests.support import decoders, text_models
from tests.support.fake_graphs import FakeRecorder

CPU, ROUNDING = torch.device("cpu"), 2e-4


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(fast_paths, "KERNEL_DEVICES", {"cpu"})
    monkeypatch.setitem(fast_paths.RECORDERS, "cpu", FakeRecorder)
    monkeypatch.setattr(graphs, "BUCKETS", (1, 4))


@pytest.fixture
def unchecked_kernel(monkeypatch):
    """The interpreter is slow, and the kernel has tests of its own."""
    monkeypatch.setattr(kernel_check, "check", lambda *_: 0.0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 1, "sliding_window": 12}
    return text_models.decoder(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", **sizes)


@pytest.mark.parametrize(
    ("sizes", "dtype", "scoring", "limit"),
    [
        ((2, 2, 16, 16), torch.float32, Scoring(1, 0, 0, None), 1e-5),
        ((6, 2, 24, 10), torch.float32, Scoring(1, 1, 1, torch.ones(6)), 1e-5),
        ((20, 1, 8, 8), torch.float16, Scoring(1, 1, 0, None), 3e-3),
    ],
)
def test_the_kernel_equals_plain_attention(sizes, dtype, scoring, limit):
    layer = Layer(None, *sizes, dtype, scoring, frozenset())
    tiled = partial(tiled_plan.TiledPlan.of, prompt_tile_tokens=tiled_plan.prompt_tile_tokens([layer]))
    assert kernel_check.check(tiled, layer, CPU) < limit


def test_graphs_serve_decodes_and_pad_on_the_spare_page(folder, unchecked_kernel):
    loaded = decoders.load(folder)
    assert loaded.parameters == {"fast_paths": "prepacked weights, the attention kernel, CUDA graphs"}
    assert decoders.error_of_mixed_steps(loaded, folder, (60, 30, 9, 6, 6)) < ROUNDING

    served = loaded.runner.logits.__self__
    assert served.buckets == [1, 4]
    decoders.fill_pool_with_nan(loaded)
    served._packed.logits = None  # so that only a graph can answer
    decoders.run(loaded, [Piece(at, 0, [7], decoders.int32([3 + at]), decoders.EVERY_LOGPROB) for at in range(2)])
    written = served._packed.layers[0].module.pooled_keys.isfinite().any(2).any(1).nonzero()[:, 0] // 16
    assert written.tolist() == [3, 4, loaded.text.decoding.pages]


@pytest.mark.parametrize("fault", ["cannot be captured", "replays nothing"])
def test_a_model_without_sound_graphs_runs_eagerly(folder, unchecked_kernel, monkeypatch, caplog, fault):
    class Faulty(FakeRecorder):
        def record(self, inputs):
            if fault == "cannot be captured":
                raise RuntimeError("operation not permitted when stream is capturing")
            return super().record(inputs)._replace(replay=lambda: None)

    monkeypatch.setitem(fast_paths.RECORDERS, "cpu", Faulty)
    loaded = decoders.load(folder)
    assert loaded.parameters == {"fast_paths": "prepacked weights, the attention kernel"}
    assert "has no CUDA graph for 4 sequences" in caplog.text
    assert decoders.error_of_mixed_steps(loaded, folder, (9, 6)) < ROUNDING


def test_a_kernel_that_is_wrong_only_on_long_contexts_is_left_out(folder, monkeypatch, caplog):
    def without_window(queries, keys, values, scoring, *tiling, attend=kernel.attend):
        return attend(queries, keys, values, scoring._replace(window=scoring.window * (scoring.window < 50)), *tiling)

    monkeypatch.setattr(kernel, "attend", without_window)
    loaded = decoders.load(folder)
    assert loaded.parameters == {"fast_paths": "prepacked weights"}
    assert "runs without the attention kernel" in caplog.text
    assert decoders.error_of_mixed_steps(loaded, folder) < ROUNDING
