"""The attention kernel without a GPU: interpreted for its results, and compiled for NVIDIA's cards."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")]


def test_the_kernel_and_the_graphs_in_the_interpreter():
    tests = Path(__file__).with_name("interpreted.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.filterwarnings("ignore:TRITON_")
@pytest.mark.parametrize(
    ("capability", "element", "heads", "width", "tile_tokens"),
    [(90, "bf16", 4, 128, 1), (90, "bf16", 4, 128, 32), (86, "fp16", 2, 256, 32), (86, "fp32", 3, 40, 42)],
)
def test_it_compiles_within_the_smallest_shared_memory(
    capability, element, heads, width, tile_tokens, tmp_path, monkeypatch
):
    """The interpreter takes Python that the compiler refuses."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from tensorpier_server.backends.transformers.decoding import kernel
    from tensorpier_server.backends.transformers.decoding.attention import Scoring

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    queries = torch.empty(1, heads, width, dtype=torch.float32 if element == "fp32" else torch.float16)
    constants = kernel.constants(queries, queries[:, :1], Scoring(1, 1, 1, queries), tile_tokens)
    options = {"num_warps": constants.pop("num_warps")}
    types = [*[f"*{element}"] * 4, "*i64", f"*{element}", "fp32", "fp32", "i32", *["constexpr"] * len(constants)]
    signature = dict(zip(kernel.attend_tile.arg_names, types, strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(6)}
    source = triton.compiler.ASTSource(kernel.attend_tile, signature, constants, aligned)
    assert triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared <= 99 * 1024
