import ml_dtypes
import numpy as np
import pytest

from tensorpier_server.ops.nn.maths.precision import store, widened
from tests.ops.calls import loaded

pytestmark = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


@pytest.fixture(autouse=True)
def kernels():
    loaded("swiglu")


def assert_same_numbers(got, due):
    numbers = ~np.isnan(due)
    assert (np.isnan(got) != numbers).all()
    assert got[numbers].tobytes() == due[numbers].tobytes()


def every(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def test_every_half_widens_exactly(dtype):
    assert_same_numbers(widened(every(dtype)), every(dtype).astype(np.float32))


@np.errstate(all="ignore")
def test_narrowing_rounds_to_nearest_even(dtype):
    exact = every(dtype).astype(np.float64)
    ties = ((exact[:-1] + exact[1:]) / 2).astype(np.float32)
    overflow = np.array([65519.996, 65520, -65520, 3.3961775e38, 3.4e38], np.float32)
    arbitrary = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(np.float32)
    near_ties = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    singles = np.concatenate([exact.astype(np.float32), ties, *near_ties, overflow, arbitrary])
    halves = np.empty(singles.shape, dtype)
    store(singles, halves)
    assert_same_numbers(halves, singles.astype(dtype))
