"""The torch backend's choice of kernels, and its chunks. Stand-ins on the CPU take the place of CUDA's kernels."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.nn.maths import cuda, on_torch
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import refused, run
from tests.ops.nn.references import FLOAT_TYPES, assert_rounded_once, double, normal, run_on_torch

BF16 = ml_dtypes.bfloat16
FLASH, CUDNN = "_scaled_dot_product_flash_attention.default", "_scaled_dot_product_cudnn_attention.default"


def attention(q, k, v, diagonal):
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(diagonal)
    y = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return y, None, None, None, 0, 0, None, None, None


STAND_INS = {
    "mm.dtype": lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    "bmm.dtype": lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    FLASH: lambda q, k, v, dropout, causal: attention(q, k, v, k.shape[2] - q.shape[2] * causal),
    CUDNN: lambda q, k, v, bias, sums, dropout, causal: attention(q, k, v, 0 if causal else k.shape[2]),
}


class Kernels(TorchDispatchMode):
    """Counts the calls that reach torch's kernels, after torch has checked their arguments."""

    def __init__(self, stand_ins=None):
        super().__init__()
        self.calls, self._stand_ins = Counter(), stand_ins or {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, kernel, types, arguments=(), keywords=None):
        self.calls[kernel.__name__] += 1
        return self._stand_ins.get(kernel.__name__, kernel)(*arguments, **keywords or {})


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    monkeypatch.setattr(cuda, "_on_cuda", lambda tensor: True)
    cuda._passes_probe.cache_clear()
    yield
    cuda._passes_probe.cache_clear()


def halves(*shapes):
    return [normal(*shape, dtype=BF16, seed=seed) for seed, shape in enumerate(shapes)]


def attention_inputs(count, pos, width=64):
    return halves((4, count, width), *[(2, count, width)] * 2, *[(2, pos + count + 3, width)] * 2)


CUDA_CASES = [
    ("fully_connected", halves((3, 5, 16), (7, 16)), {}, "mm.dtype"),
    ("matmul", halves((3, 5, 16), (16, 7)), {}, "bmm.dtype"),
    ("matmul", halves((5, 16), (16, 7)), {"relu_pre": "NORMAL"}, "bmm.dtype"),
    ("attention", attention_inputs(1, 9), {"pos": 9}, FLASH),
    ("attention", attention_inputs(11, 9, width=8), {"pos": 9}, FLASH),
    ("attention", attention_inputs(1024, 0), {}, CUDNN),
]


@pytest.mark.parametrize(("name", "inputs", "params", "kernel"), CUDA_CASES)
def test_16_bit_inputs_go_to_cudas_kernels(as_if_on_cuda, caplog, name, inputs, params, kernel):
    with Kernels(STAND_INS):
        run_on_torch(name, inputs, **params)  # with the probes
    with Kernels(STAND_INS) as kernels:
        (y,) = run_on_torch(name, inputs, **params)
    assert (kernels.calls[kernel], caplog.text) == (1, "")
    tolerance = 2e-2 if y.itemsize == 2 else 1e-5
    np.testing.assert_allclose(y.astype(float), run(name, inputs, **params)[0].astype(float), atol=tolerance)


@pytest.mark.parametrize(
    ("name", "inputs", "params"), [*(case[:3] for case in CUDA_CASES[:-1]), ("swiglu", halves((9,), (9,)), {})]
)
def test_a_kernel_that_fails_costs_only_speed(as_if_on_cuda, caplog, name, inputs, params):
    for _ in range(2):  # this CPU has none of them
        (y,) = run_on_torch(name, inputs, **params)
    assert caplog.text.count("is not used for torch.bfloat16 on cpu") == 1
    np.testing.assert_allclose(y.astype(float), run(name, inputs, **params)[0].astype(float), 1e-2, 1e-5)


def test_a_kernel_that_differs_is_not_used(as_if_on_cuda, caplog):
    inputs = attention_inputs(11, 9)
    with Kernels({FLASH: lambda q, k, v, *_: attention(q, k, v, 0)}):
        (y,) = run_on_torch("attention", inputs, pos=9)
    assert "its result differs" in caplog.text
    np.testing.assert_allclose(y.astype(float), run("attention", inputs, pos=9)[0].astype(float), 1e-2, 1e-5)


def test_fused_attention_comes_in_chunks_and_counts_its_workspace(as_if_on_cuda, monkeypatch):
    monkeypatch.setattr(on_torch, "_CPU_CHUNK", 1 << 16)
    inputs = attention_inputs(30, 9)
    with Kernels(STAND_INS) as kernels:
        (y,) = run_on_torch("attention", inputs, pos=9)
        with refused(Cause.TOO_LARGE, "bytes of workspace"):
            run_on_torch("attention", inputs, RunContext(run_memory=1000), pos=9)
    assert kernels.calls[FLASH] > 3
    np.testing.assert_allclose(y.astype(float), run("attention", inputs, pos=9)[0].astype(float), atol=2e-2)


@pytest.mark.parametrize("switch", [True, False])
@pytest.mark.parametrize(
    ("x", "w", "tf32"), [(np.float32, np.float32, False), (BF16, np.float32, False), (BF16, BF16, True)]
)
def test_a_convolution_uses_tf32_only_where_that_is_exact(monkeypatch, switch, x, w, tf32):
    def convolution(*arguments):
        seen.append((arguments[-1], torch.backends.cudnn.allow_tf32))
        return torch.ops.aten._convolution.default(*arguments)

    seen = []
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", switch)
    with Kernels({"_convolution.default": convolution}):
        run_on_torch("conv2d", [normal(1, 2, 4, 4, dtype=x), normal(3, 2, 3, 3, dtype=w)])
    assert seen == [(tf32, switch)]


@settings(max_examples=60)
@given(st.data())
def test_a_product_is_rounded_once_however_it_is_cut(data):
    dtype, batch = data.draw(st.sampled_from(FLOAT_TYPES)), data.draw(st.integers(2, 5))
    rows, inner, columns = (data.draw(st.sampled_from([1, 3, 40, 150])) for _ in range(3))
    batches = [data.draw(st.sampled_from([(), (1,), (batch,)])) for _ in "ab"]
    a, b = normal(*batches[0], rows, inner, dtype=dtype), normal(*batches[1], inner, columns, dtype=dtype, seed=1)
    alpha, beta = (data.draw(st.sampled_from([0, 1, -0.3])) for _ in range(2))
    c = normal(*(double(a) @ double(b)).shape, dtype=dtype, seed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_torch, "_CPU_CHUNK", 1 << data.draw(st.integers(10, 24)))
        (y,) = run_on_torch("gemm", [a, b, c], alpha=alpha, beta=beta)
    assert_rounded_once(y, alpha * double(a) @ double(b) + beta * double(c), dtype, slack=1e-4)


@pytest.mark.parametrize(
    ("name", "shapes", "kernel"),
    [
        ("gemm", [(200, 8), (8, 8)], torch.ops.aten.addmm.out),
        ("gemm", [(40, 2, 1), (40, 1, 2)], torch.ops.aten.baddbmm.out),
        ("fully_connected", [(200, 8), (8, 8)], torch.ops.aten.mm.default),
        ("conv2d", [(5, 8, 9, 9), (8, 8, 3, 3)], torch.ops.aten._convolution.default),
    ],
)
def test_a_large_op_can_be_stopped_between_its_chunks(monkeypatch, name, shapes, kernel):
    def stop_and_run(*arguments, **keywords):
        context.stop()
        return kernel(*arguments, **keywords)

    monkeypatch.setattr(on_torch, "_CPU_CHUNK", 1 << 15)
    inputs, context = [normal(*shape) for shape in shapes], RunContext()
    with Kernels() as whole:
        np.testing.assert_allclose(*run_on_torch(name, inputs), *run(name, inputs), atol=1e-4)
    with Kernels({kernel.__name__: stop_and_run}) as stopped, refused(Cause.TIMEOUT, "interrupted"):
        run_on_torch(name, inputs, context)
    assert whole.calls[kernel.__name__] > stopped.calls[kernel.__name__] == 1
