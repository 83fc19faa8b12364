"""gemm, the norms, rope and swiglu."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import refused, run, zeros
from tests.ops.nn.references import (
    FLOAT_TYPES,
    assert_rounded_once,
    check_hostile_calls,
    double,
    normal,
    run_on_torch,
)

in_each_type = pytest.mark.parametrize("dtype", FLOAT_TYPES)


def halves(*shape):
    return np.zeros(shape, np.float16)


@in_each_type
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 70), (70, 33)),
        ((20, 9), (9, 5)),
        ((3, 2, 7), (3, 7, 5)),
        ((1, 9, 7), (4, 7, 5)),
        ((3, 2, 7), (7, 5)),
        ((2, 0), (0, 3)),
    ],
)
def test_gemm(on_device, dtype, a, b):
    a, b = normal(*a, dtype=dtype), normal(*b, dtype=dtype)
    product = double(a) @ double(b)
    c = normal(*product.shape, dtype=dtype, seed=1)
    assert_rounded_once(*on_device.run_op("gemm", [a, b]), product, dtype)
    assert_rounded_once(*on_device.run_op("gemm", [a, b, c]), product + double(c), dtype)
    (y,) = on_device.run_op("gemm", [a, b, c], {"alpha": 0.75, "beta": -3})
    assert_rounded_once(y, 0.75 * product - 3 * double(c), dtype)


@in_each_type
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 1030), (1030, 2101)),
        ((1030, 9), (9, 1100)),
        ((10, 2101), (2101, 1030)),
        ((700, 9, 20), (700, 20, 9)),
        ((700, 2, 20), (1, 20, 30)),
    ],
)
def test_gemm_of_many_tiles(dtype, a, b):
    a, b = normal(*a, dtype=dtype), normal(*b, dtype=dtype)
    product = double(a) @ double(b)
    c = normal(*product.shape, dtype=dtype)
    for backend in (run, run_on_torch):
        assert_rounded_once(*backend("gemm", [a, b, c], beta=2), product + 2 * double(c), dtype, slack=5e-4)


@in_each_type
def test_a_long_sum_is_rounded_only_at_its_end(on_device, dtype):
    """With so few results, a GPU splits the sum. Partial sums in 16 bits would leave nothing of this one."""
    a, b = np.ones((8, 1 << 16), dtype), np.ones((1 << 16, 8), dtype)
    b[1 << 15 :], b[0] = -1, 1.25
    assert (on_device.run_op("gemm", [a, b])[0] == 0.25).all()


@in_each_type
def test_an_alpha_of_zero_keeps_the_products_nan(on_device, dtype):
    a = np.full((1, 1), np.nan, dtype)
    assert np.isnan(on_device.run_op("gemm", [a, a], {"alpha": 0})[0]).all()


def test_torch_counts_a_widened_block_as_workspace():
    with refused(Cause.TOO_LARGE, "bytes of workspace"):
        run_on_torch("gemm", [halves(1, 2048), halves(2048, 2048)], RunContext(run_memory=1 << 20))


def test_gemm_leaves_c_alone_and_does_not_read_it_when_beta_is_zero(on_device):
    with on_device.put(np.full((1, 1), np.nan, np.float32)) as c:
        assert on_device.run_op("gemm", [[[2.0]], [[3.0]], c], {"beta": 0})[0].tolist() == [[6]]
        assert np.isnan(c.numpy()).all()


def test_nothing_in_between_overflows_fp16(on_device):
    large = np.full((1, 4), 1024, np.float16)
    assert on_device.run_op("gemm", [large, large.T], {"alpha": 2**-10})[0].tolist() == [[4096]]
    assert on_device.run_op("rms_norm", [large, np.ones(4)])[0].tolist() == [[1] * 4]
    y, total = on_device.run_op("add_rms_norm", [large * 48, large * 48, np.ones(4)])
    assert (y.tolist(), total.tolist()) == ([[1] * 4], [[np.inf] * 4])


@pytest.mark.parametrize(
    ("dtype", "weights"),
    [(np.float32, np.float32), *((half, each) for half in FLOAT_TYPES[1:] for each in FLOAT_TYPES)],
)
@pytest.mark.parametrize("shape", [(3, 1), (2, 40, 2050)])
def test_norms(on_device, dtype, weights, shape):
    a, b, w = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype, seed=1), normal(shape[-1], dtype=weights)
    (y,) = on_device.run_op("rms_norm", [a, w], {"epsilon": 0.25})
    assert_rounded_once(y, functional.rms_norm(double(a), shape[-1:], double(w), 0.25), dtype)
    y, total = on_device.run_op("add_rms_norm", [a, b, w], {"eps": 0.5})
    assert_rounded_once(y, functional.rms_norm(double(a) + double(b), shape[-1:], double(w), 0.5), dtype)
    assert_rounded_once(total, double(a) + double(b), dtype, slack=0)


def rotated(x, positions, sin, cos, neox):
    turns = torch.complex(double(cos), double(sin))[torch.tensor(positions.astype(np.int64))].unsqueeze(-2)
    x = double(x)
    if neox:
        pairs = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1)
    return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(-2)


@in_each_type
@pytest.mark.parametrize(("algo", "neox"), [(None, False), (1, True)])
@pytest.mark.parametrize(
    ("shape", "of_positions", "index_type"),
    [((5, 3, 6), (5,), np.int32), ((3, 5, 2, 2), (3, 5), np.uint64), ((3, 101, 4, 128), (101,), np.uint8)],
)
def test_rope(on_device, dtype, algo, neox, shape, of_positions, index_type):
    x, angles = normal(*shape, dtype=dtype), normal(50, shape[-1] // 2)
    positions = np.random.default_rng(0).integers(0, 50, of_positions).astype(index_type)
    inputs = [x, positions, np.sin(angles).astype(dtype), np.cos(angles)]
    (y,) = on_device.run_op("rope", inputs, algo and {"algo": algo})
    assert_rounded_once(y, rotated(*inputs, neox), dtype)


@pytest.mark.parametrize("algo", ["GPT_NEOX", "gpt-neox", "neox", "INFINIOP_ROPE_ALGO_GPT_NEOX"])
def test_ropes_algo_by_name(algo):
    (y,) = run("rope", [[[[1.0, 2, 3, 4]]], [0], [[1.0, 1]], [[0.0, 0]]], algo=algo)
    assert y.tolist() == [[[-3, -4, 1, 2]]]


def test_rope_without_heads_gathers_nothing_from_the_tables(on_device):
    tokens, table = 1 << 18, zeros(1, 1 << 18)
    inputs = [zeros(tokens, 0, 1 << 19), np.zeros(tokens, np.uint8), table, table]
    assert on_device.run_op("rope", inputs, {"mode": "gpt_j"})[0].shape == inputs[0].shape


@in_each_type
@pytest.mark.parametrize("shape", [(), (3, 5), (2, 3, 30_001)])
def test_swiglu(on_device, dtype, shape):
    up, gate = normal(*shape, dtype=dtype), np.asarray(normal(*shape, seed=1) * 30).astype(dtype)
    (y,) = on_device.run_op("swiglu", [up, gate])
    assert_rounded_once(y, double(up) * functional.silu(double(gate)), dtype, slack=1e-7)


def test_float64_counts_as_float32(on_device):
    a, b = normal(2, 3, dtype=np.float64), normal(3, 3)
    assert_rounded_once(*on_device.run_op("gemm", [a, b]), double(a) @ double(b))
    assert_rounded_once(*on_device.run_op("swiglu", [a, a]), double(a) * functional.silu(double(a)))
    assert on_device.op_dtypes("add_rms_norm", [np.float64] * 3) == [np.float32] * 2


TABLES = [zeros(4, 3), zeros(4, 3)]


@pytest.mark.parametrize(
    ("name", "inputs", "params", "cause", "text"),
    [
        ("gemm", [zeros(2, 3), zeros(4, 2)], {}, Cause.BAD_SHAPE, "as many columns as b"),
        ("gemm", [zeros(3), zeros(3, 2)], {}, Cause.BAD_SHAPE, "[M, K] or [B, M, K]"),
        ("gemm", [zeros(2, 1, 1), zeros(3, 1, 1)], {}, Cause.BAD_SHAPE, "one batch size"),
        ("gemm", [zeros(2, 3), zeros(3, 4), zeros(4)], {}, Cause.BAD_SHAPE, "c must have shape [2, 4]"),
        ("gemm", [zeros(2, 3), zeros(3, 4)], {"beta": 1}, Cause.BAD_REQUEST, "c is needed"),
        ("gemm", [zeros(2, 3), halves(3, 4)], {}, Cause.BAD_DTYPE, "b must hold FP32 as a does, but FP16 came"),
        ("gemm", [zeros(2**20, 0), zeros(0, 2**10)], {}, Cause.TOO_LARGE, "max_response"),
        ("rms_norm", [zeros(2, 3), zeros(2)], {}, Cause.BAD_SHAPE, "w must have shape [3]"),
        ("rms_norm", [zeros(1, 1, 2, 3), zeros(3)], {}, Cause.BAD_SHAPE, "[N, D] or [B, N, D]"),
        ("rms_norm", [zeros(2, 3), halves(3)], {}, Cause.BAD_DTYPE, "w must hold FP32"),
        ("rms_norm", [np.zeros((2, 3), np.int32), zeros(3)], {}, Cause.BAD_DTYPE, "INT32 came"),
        ("rms_norm", [zeros(2, 3), zeros(3)], {"eps": -1}, Cause.BAD_REQUEST, "epsilon"),
        ("add_rms_norm", [zeros(2, 3), zeros(1, 3), zeros(3)], {}, Cause.BAD_SHAPE, "b must have shape [2, 3]"),
        ("rope", [zeros(2, 1, 7), [0, 1], *TABLES], {}, Cause.BAD_SHAPE, "must be even"),
        ("rope", [zeros(2, 1, 6), [[0, 1]], *TABLES], {}, Cause.BAD_SHAPE, "positions must have shape [2]"),
        ("rope", [zeros(2, 1, 8), [0, 1], *TABLES], {}, Cause.BAD_SHAPE, "sin must have shape [P, 4]"),
        ("rope", [zeros(2, 1, 6), [0.0, 1.0], *TABLES], {}, Cause.BAD_DTYPE, "must hold integers"),
        ("rope", [zeros(2, 1, 6), [0, 4], *TABLES], {}, Cause.BAD_REQUEST, "from 0 to 3, but 4 came"),
        ("rope", [zeros(2, 1, 6), [-1, 0], *TABLES], {}, Cause.BAD_REQUEST, "from 0 to 3, but -1 came"),
        (
            "rope",
            [zeros(1, 1, 6), np.uint64([2**64 - 1]), *TABLES],
            {},
            Cause.BAD_REQUEST,
            f"input positions must be from 0 to 3, but {2**64 - 1} came",
        ),
        ("rope", [zeros(1, 1, 6), [0], zeros(0, 3), zeros(0, 3)], {}, Cause.BAD_REQUEST, "input positions must be"),
        ("swiglu", [zeros(2, 3), zeros(3)], {}, Cause.BAD_SHAPE, "gate must have shape [2, 3]"),
        ("swiglu", [halves(3), zeros(3)], {}, Cause.BAD_DTYPE, "gate must hold FP16"),
    ],
)
def test_refusals(on_device, name, inputs, params, cause, text):
    with refused(cause, text):
        on_device.run_op(name, inputs, params)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[::2])
@pytest.mark.parametrize(
    ("name", "shapes", "params"),
    [
        ("gemm", [(2, 3, 5), (2, 5, 6), (2, 3, 6)], {"alpha": 0.5, "beta": 2.0}),
        ("gemm", [(1, 3, 5), (2, 5, 6)], {}),
        ("rms_norm", [(2, 3, 5), (5,)], {}),
        ("add_rms_norm", [(3, 5), (3, 5), (5,)], {}),
        ("rope", [(2, 5, 1, 6), np.arange(5), (7, 3), (7, 3)], {}),
        ("swiglu", [(3, 5), (3, 5)], {}),
    ],
)
def test_hostile_calls(dtype, name, shapes, params):
    inputs = [
        normal(*each, dtype=dtype, seed=at) if isinstance(each, tuple) else each for at, each in enumerate(shapes)
    ]
    check_hostile_calls(name, inputs, params)
