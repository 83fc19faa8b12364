"""What the self-check accepts and rejects."""

import ml_dtypes
import numpy as np
import pytest

from tensorpier.protocol.element_types import ElementType
from tensorpier_server.backends import self_check
from tensorpier_server.backends.self_check import Mismatch
from tensorpier_server.spec.signature import Signature, TensorSpec

SIGNATURE = Signature({name: TensorSpec(name, ElementType.FP32, (-1, 64)) for name in "ab"}, {})
WEIGHTS = np.random.default_rng(0).standard_normal((64, 16), np.float32)
PROBES = [self_check.probe(SIGNATURE, dict.fromkeys("ab", (4, 64)), seed) for seed in range(3)]


def model(inputs, dtype=np.float32):
    y = ((inputs["a"] - inputs["b"]).astype(dtype) @ WEIGHTS.astype(dtype)).astype(dtype).astype(np.float32)
    return {"y": y, "best": y.argmax(1), "masked": np.where(np.arange(16) < 3, np.finfo(np.float32).min, y)}


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_rounding_passes_at_its_own_precision(precision, dtype):
    assert 0 < self_check.check(lambda x: model(x, dtype), model, PROBES, self_check.tolerance(precision)) < 0.01


@pytest.mark.parametrize(
    ("name", "spoil", "phrase"),
    [
        ("y", lambda y: y[::-1], "differs"),
        ("y", lambda y: y * 1.3, "differs"),
        ("y", lambda y: np.where(y == y.max(), np.nan, y), "NaN"),
        ("y", lambda y: np.where(y == y.max(), np.inf, y), "overflows"),
        ("y", lambda y: y[:-1], "its outputs are"),
        ("y", lambda y: y.astype(np.float16), "its outputs are"),
        ("best", lambda best: best + 1, "values of output"),
        ("masked", lambda y: np.where(y < -1e30, -y, y), "overflows"),
        ("masked", lambda y: np.where(y < -1e30, y, 0), "differs"),
    ],
)
def test_faults_fail_even_at_the_coarsest_precision(name, spoil, phrase):
    with pytest.raises(Mismatch, match=phrase):
        self_check.check(
            lambda x: model(x) | {name: spoil(model(x)[name])}, model, PROBES, self_check.tolerance("bf16")
        )


def test_an_output_that_never_changes_fails_though_it_is_close():
    def nearly_constant(inputs):
        return {"y": 50 + model(inputs)["y"]}

    with pytest.raises(Mismatch, match="does not change"):
        self_check.check(lambda _: nearly_constant(PROBES[0]), nearly_constant, PROBES, self_check.tolerance("bf16"))


@pytest.mark.parametrize("element", [ElementType.INT64, ElementType.BOOL, ElementType.BF16, ElementType.BYTES])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (3, 2)])
def test_probes_repeat_and_differ_however_small(element, shape):
    signature = Signature({"x": TensorSpec("x", element, shape)}, {})
    first, again, second = (self_check.probe(signature, {"x": shape}, seed)["x"] for seed in (0, 0, 1))
    assert (first.dtype, first.shape) == (element.dtype, shape)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
