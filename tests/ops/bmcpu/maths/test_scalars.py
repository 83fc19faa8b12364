import numpy as np
import pytest

from tensorpier_server.ops.bmcpu.maths.scalars import exp, round_away, sigmoid
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Out
from tensorpier_server.ops.kernels.cache import KernelCache
from tensorpier_server.ops.kernels.kernel import kernel


@kernel
def all_three(x: Floats1, results: Out[Floats2]):
    for position in range(len(x)):
        results[0, position] = exp(x[position])
        results[1, position] = sigmoid(x[position])
        results[2, position] = round_away(x[position])


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    # The cache follows only the package's own code, so a shared one would miss a change to what this kernel calls.
    KernelCache(tmp_path_factory.mktemp("kernels")).load(all_three)

    def apply(function, x):
        results = np.empty((3, len(x)), np.float32)
        all_three(np.array(x, np.float32), results)
        return results[[exp, sigmoid, round_away].index(function)]

    return apply


def test_exp_is_within_two_units_in_the_last_place(apply):
    x = np.concatenate([np.linspace(-110, 88.72, 300_000), np.geomspace(1e-30, 1, 1000)]).astype(np.float32)
    np.testing.assert_array_max_ulp(apply(exp, x), np.exp(x, dtype=np.float64).astype(np.float32), 2)


def test_sigmoid_agrees_with_float64(apply):
    x = np.linspace(-87, 40, 100_000, dtype=np.float32)
    np.testing.assert_allclose(apply(sigmoid, x), 1 / (1 + np.exp(-x, dtype=np.float64)), rtol=3e-7)


@pytest.mark.parametrize(
    ("function", "x", "due"),
    [
        (exp, [0, 88.73, 3e38, np.inf, -104, -3e38, -np.inf, np.nan], [1, np.inf, np.inf, np.inf, 0, 0, 0, np.nan]),
        (sigmoid, [0, 200, np.inf, -200, -np.inf, np.nan], [0.5, 1, 1, 0, 0, np.nan]),
        (round_away, [0.5, 2.5, -0.5, -1.5, 0.49999997, -0.49999997, 1.4999999], [1, 3, -1, -2, 0, 0, 1]),
        (round_away, [2**23 - 0.5, 2**23 + 1, -np.inf, np.nan], [2**23, 2**23 + 1, -np.inf, np.nan]),
    ],
)
def test_exact_values(apply, function, x, due):
    np.testing.assert_array_equal(apply(function, x), due)
