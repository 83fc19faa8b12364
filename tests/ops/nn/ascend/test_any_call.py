"""Seeded calls with any shapes, types and params: both backends refuse alike, or give the same bits."""

import numpy as np
import pytest
import torch

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.ops.nn import on_torch
from tensorpier_server.ops.nn.ascend.quant_modes import QUANT_MODES
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import loaded, memory_under, process, refused, run
from tests.ops.nn.ascend.exact import TYPES, as_doubles, assert_same_bits, bits, dtype, from_bits
from tests.ops.nn.references import run_on_torch
from tests.ops.spoiling import pick

JUNK = (None, True, -1, 2**70, 1e300, "NaN", "", "V", [], [[1]], [1, None], {"a": 1})
SATURATION = {"saturate": (True, False), "saturation.float8": (False,), "saturation.float": (True,), "strategy": (0, 1)}
FACTORS = (0, 1, -0.37, 3e38, 2e-38, [0.5, 2, 3])


def some_params(rng, choices, share):
    return {
        name: pick(rng, values if rng.random() < 0.95 else JUNK)
        for name, values in choices.items()
        if rng.random() < share
    }


def cast_call(rng):
    source, shape = pick(rng, TYPES), rng.choice([0, 1, 3, 4, 8], rng.integers(4))
    x = from_bits(rng.integers(0, 256 ** dtype(source).itemsize, shape, bits(np.zeros(1, dtype(source))).dtype), source)
    choices = SATURATION | {"round_mode": range(7), "position": (0, 1, 2, 3, "ODD", "third_quarter")}
    return [x], {"to": pick(rng, TYPES)} | some_params(rng, choices, 0.3)


def matmul_call(rng):
    rows, depth, columns = pick(rng, (0, 1, 2, 6)), pick(rng, (0, 1, 5)), pick(rng, (0, 3, 3, 32))
    types = ["INT8", "UINT8"] if rng.random() < 0.4 else TYPES
    shapes = [(*pick(rng, ((), (), (1,), (2,), (3, 1), (0,))), *matrix) for matrix in ((rows, depth), (depth, columns))]
    # Small integers sum alike in any order.
    inputs = [rng.integers(-8, 9, shape).astype(np.int8).astype(dtype(pick(rng, types))) for shape in shapes]
    inputs = [each % 16 if each.dtype.kind == "u" else each for each in inputs]
    choices = SATURATION | {"hf32": (0, 1), "hf32_bits": (10, 11), "dual_dst": (1, 2), "signed": (False,)}
    params = some_params(rng, choices, 0.15) | some_params(rng, {"quant": list(QUANT_MODES)}, 0.7)
    if "quant" in params:
        params |= some_params(rng, {"scale": FACTORS, "offset": (-256, 255, [1, 2, 3])}, 0.4)
        params |= some_params(rng, {"quant_word": rng.integers(0, 2**63, 4).tolist()}, 0.2)
    return inputs, params | pick(rng, ({}, {}, {"relu_pre": 1}, {"relu_pre": 3, "alpha": pick(rng, FACTORS)}))


@pytest.mark.parametrize(("name", "call"), [("cast", cast_call), ("matmul", matmul_call)])
def test_both_backends_give_the_same_bits_or_a_typed_refusal(name, call):
    results = 0
    for seed in range(1200):
        inputs, params = call(np.random.default_rng(seed))
        try:
            expected = run(name, inputs, **params)
        except OdlaError as refusal:
            assert refusal.cause in (Cause.BAD_REQUEST, Cause.BAD_SHAPE, Cause.BAD_DTYPE), seed
            continue
        results += 1
        for got, each in zip(run_on_torch(name, inputs, **params), expected, strict=True):
            assert_same_bits(got, each)
    assert results > 250


@pytest.mark.parametrize("backend", [run, run_on_torch])
@pytest.mark.parametrize(
    ("shapes", "name", "params", "needed"),
    [
        ([(8, 16), (16, 32)], "FP16", {}, 4 * (128 + 512)),
        ([(8, 16), (16, 32)], "FP32", {"hf32": 1}, 4 * (128 + 512)),
        ([(8, 16), (16, 32)], "FP32", {"dual_dst": 1}, 4 * 256),
        ([(3, 1, 8, 16), (5, 16, 32)], "FP32", {}, 4 * 15 * (128 + 512)),
    ],
)
def test_a_products_workspace_is_limited(backend, shapes, name, params, needed):
    inputs = [np.ones(shape, dtype(name)) for shape in shapes]
    with refused(Cause.TOO_LARGE, f"needs {needed} bytes of workspace"):
        backend("matmul", inputs, context=RunContext(run_memory=needed - 1), **params)
    assert (as_doubles(backend("matmul", inputs, context=RunContext(run_memory=needed), **params)[0]) == 16).all()


def test_all_work_stays_on_the_inputs_device():
    """A meta tensor has no values, so reading one on the host fails."""
    x, bytes_ = torch.empty((600, 600), device="meta"), torch.empty((32, 32), dtype=torch.int8, device="meta")
    for name, tensors, named in [
        ("cast", [x], {"to": "FP8E4M3", "position": 2}),
        ("cast", [x.half()], {"to": "UINT32"}),
        ("matmul", [x, x], {"hf32": 1, "quant": "QF322BF16_PRE", "relu_pre": 2, "alpha": 0.5}),
        ("matmul", [bytes_, bytes_], {"quant": "REQ8", "quant_word": 0x3F800000 | 1 << 36}),
        ("matmul", [bytes_, bytes_], {"dual_dst": 2}),
    ]:
        op = loaded(name)
        assert all(each.is_meta for each in on_torch.process(op, tensors, op.parse_params(named), RunContext()))


def test_one_matrix_serves_a_whole_batch_without_copies():
    with memory_under(8):
        [c] = run("matmul", [np.ones((10, 20, 1, 500), np.float32), np.ones((500, 500), np.float32)])
    assert (c == 500).all()


def test_a_cast_needs_little_beside_its_result():
    x = np.ones(2_000_000, np.float32)
    with memory_under(5):
        [y] = process("cast", [x], to="INT8")
    assert (y == 1).all()
