import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.calls import refused, zeros
from tests.ops.nn.references import FLOAT_TYPES, check_hostile_calls, double, normal


def sample(client, logits, **params):
    (index,) = client.run_op("random_sample", [logits], params)
    assert (index.dtype, index.shape) == (np.int32, ())
    return int(index)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("topp", "topk", "temperature"), [(1, None, 1), (0.9, 50, 0.7), (0.2, 4000, 2), (1, 3, 9)])
def test_random_sample(on_device, dtype, topp, topk, temperature):
    logits = (normal(3000) * 4).astype(dtype)
    ranked, order = double(logits).sort(descending=True, stable=True)
    sums = (ranked / temperature).softmax(0).cumsum(0)
    for r in (0.03, 0.4, 0.77, 0.95):
        due = order[sums >= r * min(sums[:topk][-1], topp)][0]
        assert sample(on_device, logits, random_val=r, topp=topp, topk=topk, temperature=temperature) == due


@pytest.mark.parametrize("greedy", [{"r": 0}, {"topp": 0}, {"temperature": 0}, {"topk": 1}])
def test_the_first_maximum(on_device, greedy):
    assert sample(on_device, [[1.0, 2, 2, 2, 1]], **{"r": 0.99} | greedy) == 1


def test_equal_logits_keep_their_order_and_a_threshold_that_is_met_exactly_counts(on_device):
    logits = [-0.0, 0.0, -0.0, 0.0]
    assert [sample(on_device, logits, r=r) for r in (0.25, 0.26, 0.5, 0.75, 1)] == [0, 1, 1, 2, 3]
    assert sample(on_device, logits, r=1, top_k=2) == sample(on_device, logits, r=1, top_p=0.5) == 1
    assert sample(on_device, zeros(5), random=0.6) == 2


@pytest.mark.parametrize(
    ("logits", "first", "last"),
    [([np.nan, 1, -np.inf, 0], 1, 3), ([1, np.inf, 2, np.inf], 1, 3), ([np.nan, -np.inf], 0, 1)],
)
def test_logits_that_are_not_finite(on_device, logits, first, last):
    assert [sample(on_device, logits, r=r) for r in (0, 0.1, 1)] == [first, first, last]


@pytest.mark.parametrize(
    ("logits", "params", "cause", "text"),
    [
        (zeros(0), {}, Cause.BAD_SHAPE, "one row that is not empty"),
        (zeros(2, 3), {}, Cause.BAD_SHAPE, "one row"),
        (np.zeros(3, np.int32), {}, Cause.BAD_DTYPE, "INT32 came"),
        (zeros(3), {"topk": 0}, Cause.BAD_REQUEST, "topk must be an integer from 1"),
        (zeros(3), {"r": 1.5}, Cause.BAD_REQUEST, "random_val must be a number from 0 to 1"),
        (zeros(3), {"temperature": -1}, Cause.BAD_REQUEST, "temperature"),
    ],
)
def test_refusals(on_device, logits, params, cause, text):
    with refused(cause, text):
        on_device.run_op("random_sample", [logits], params)


def test_hostile_calls():
    check_hostile_calls("random_sample", [normal(70)], {"random_val": 0.6, "topp": 0.9, "topk": 5, "temperature": 2.0})
