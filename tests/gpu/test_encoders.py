"""Encoders on each torch device, against the CPU. On a GPU these run the kernels and graphs of packed texts."""

import numpy as np
import pytest

from tests.support.devices import TORCH_DEVICES
from tests.support.encoders import CPU, Encoder

pytestmark = pytest.mark.slow

ERRORS = {None: 1e-4, "fp16": 1e-2, "bf16": 8e-2}


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("roberta", {"labels": 3}),
        ("modernbert", {"local_attention": 16, "global_attn_every_n_layers": 2}),
        ("qwen3", {}),
        ("mpnet", {}),
    ],
)
def test_batches_give_the_cpus_results(tmp_path, caplog, device, precision, family, config):
    from tensorpier.protocol.text import Task
    from tensorpier_server.backends import background
    from tests.support import text_models

    is_gpu = device.startswith("nvidia")
    if not is_gpu and device != "torch-cpu":
        pytest.skip("its torch plug-in is loaded only in a worker")
    where = CPU._replace(name=device, torch_device="cpu")
    if is_gpu:
        where = where._replace(kind="nvidia", torch_device=f"cuda:{device.partition(':')[2] or 0}")
    text_models.encoder(tmp_path, family, initializer_range=0.1, **config)
    task = None if "labels" in config else Task.EMBEDDING
    caplog.set_level("INFO")
    plain, ours = Encoder(tmp_path, task=task), Encoder(tmp_path, where, task=task, precision=precision)
    random = np.random.default_rng(0)
    for lengths in [[5], [1] * 33, [60, 200, 41], random.integers(1, 200, 100 if is_gpu else 12)] * (
        5 if is_gpu else 1
    ):
        rows = [random.integers(4, text_models.VOCABULARY, length) for length in lengths]
        got, due = ours.run(rows), plain.run(rows)
        assert (np.linalg.norm(got - due, axis=1) / np.linalg.norm(due, axis=1)).max() < ERRORS[precision]
        background.wait()
    is_packed = family != "mpnet" and not (is_gpu and family == "modernbert" and precision is None)
    assert ours.batching == ("packed" if is_packed else "padded")
    assert ("a CUDA graph runs" in caplog.text) == (is_gpu and is_packed)
    assert "no CUDA graph" not in caplog.text
