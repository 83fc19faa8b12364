import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.calls import refused, run, zeros


def hard_floats():
    """Every magnitude, the halves, the zeros and peaks of the waves, and the neighbours of all those."""
    rng = np.random.default_rng(0)
    any_bits = rng.integers(2**32, size=60_000, dtype=np.uint32).view(np.float32)
    quarter_turns = np.round(2 ** rng.uniform(0, 25, 40_000)) * np.pi / 2
    listed = [0, 2**23, 2**24, np.inf, np.nan]
    chosen = np.concatenate([np.arange(200) / 2, quarter_turns, rng.uniform(0, 20, 40_000), listed]).astype(np.float32)
    near = np.concatenate([chosen, np.nextafter(chosen, 0), np.nextafter(chosen, np.inf)])
    return np.concatenate([any_bits, near, -near])


def half_away(x):
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@pytest.mark.parametrize(
    ("function", "oracle", "tolerance"),
    [
        ("sin", np.sin, 3e-7),
        ("cos", np.cos, 3e-7),
        ("is_finite", np.isfinite, 0),
        ("ceil", np.ceil, 0),
        ("floor", np.floor, 0),
        ("round", half_away, 0),
    ],
)
def test_each_function_agrees_with_float64(function, oracle, tolerance):
    x = hard_floats()
    with np.errstate(invalid="ignore"):
        due = oracle(x.astype(np.float64))
    np.testing.assert_allclose(run("unary", [x], unary_op=function)[0], due, rtol=tolerance)


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_a_wave_stays_within_one(function):
    x = np.linspace(-1e-3, 1e-3, 20_000) + np.arange(4)[:, None] * np.pi / 2
    assert np.abs(run("unary", [x], unary_op=function)[0]).max() == 1


@pytest.mark.parametrize("shape", [(), (0,), (2**40, 0), (2, 3)])
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64])
def test_the_output_is_float32_of_the_same_shape(shape, dtype):
    [output] = run("unary", [np.zeros(shape, dtype)], unary_op="cos")
    np.testing.assert_array_equal(output, np.ones(shape, np.float32), strict=True)


@pytest.mark.parametrize(("params", "text"), [({}, "missing: unary_op"), ({"unary_op": 6}, "but 6 came")])
def test_refusals(params, text):
    with refused(Cause.BAD_REQUEST, text):
        run("unary", [zeros(2)], **params)


@pytest.mark.parametrize(
    ("function", "x", "due"),
    [
        ("floor", 2.99999999, 2),
        ("ceil", 2.00000001, 3),
        ("round", 0.49999999999, 0),
        ("round", -2.5, -3),
        ("is_finite", 1e300, 1),
    ],
)
def test_float64_is_not_rounded_first(function, x, due):
    assert run("unary", [x], unary_op=function)[0] == due
