import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.numeric.rankings import assert_picked, drawn, drawn_k, ranking
from tests.ops.calls import refused, reshape, run, zeros

INDEX_TYPES = {0: np.float32, 6: np.int32, 7: np.uint32}


def test_argsort_agrees_with_a_stable_sort():
    for seed in range(200):
        x, axis = drawn(np.random.default_rng(seed))
        [indices] = run("argsort", [x], axis=axis, is_ascend=seed % 2)
        due = ranking(x, axis, descending=not seed % 2).astype(np.float32)
        np.testing.assert_array_equal(indices, due, f"seed {seed}", strict=True)


def test_topk_mx_agrees_with_a_stable_sort():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        x, axis = drawn(rng, shortest=1)
        flattened = x.size > 0 and rng.random() < 0.3
        lanes, along = (x.ravel(), 0) if flattened else (x, axis)
        k = drawn_k(rng, lanes.shape[along]) if rng.random() < 0.8 else int(rng.integers(-3, 1))
        is_ascend, code = int(rng.choice([0, 0, 1, -5])), int(rng.choice(list(INDEX_TYPES)))
        params = {"k": k, "axis": x.ndim + seed % 3 if flattened else axis, "is_ascend": is_ascend, "dtype": code}
        due = ranking(lanes, along, not is_ascend).take(np.arange(k if k > 0 else lanes.shape[along]), along)
        due_mask = zeros(*lanes.shape)
        np.put_along_axis(due_mask, due, 1, along)

        [indices], [values], both, [mask] = (run("topk_mx", [x], ret_type=kind, **params) for kind in range(4))

        for got in (indices, both[1]):
            np.testing.assert_array_equal(got, due.astype(INDEX_TYPES[code]), f"seed {seed}", strict=True)
        for got in (values, both[0]):
            assert_picked(got, lanes, due, along)
        np.testing.assert_array_equal(mask, due_mask.reshape(x.shape), strict=True)


@pytest.mark.parametrize(
    ("name", "shape", "params", "due"),
    [
        ("argsort", (2**24 + 1,), {}, [(2**24 + 1,)]),
        ("topk_mx", (2, 5), {}, [(2, 1)]),
        ("topk_mx", (2, 5), {"k": 0, "axis": 2, "ret_type": "both"}, [(10,), (10,)]),
        ("topk_mx", (2, 5), {"k": 7, "axis": 9, "ret_type": "mask"}, [(2, 5)]),
        ("topk_mx", (2**25,), {"dtype": "int32"}, [(1,)]),
        ("topk_mx", (2**25,), {"ret_type": "value"}, [(1,)]),
    ],
)
def test_reshape(name, shape, params, due):
    assert reshape(name, [shape], **params) == due


def test_an_empty_mask_may_have_huge_axes():
    assert run("topk_mx", [zeros(2**40, 0, 6)], ret_type="mask")[0].shape == (2**40, 0, 6)


@pytest.mark.parametrize(
    ("name", "shape", "params", "cause", "text"),
    [
        ("argsort", (), {}, Cause.BAD_SHAPE, "at least one dimension"),
        ("argsort", (2, 3), {"axis": 2}, Cause.BAD_REQUEST, "axis must be from -2 to 1"),
        ("argsort", (2**24 + 2,), {}, Cause.BAD_SHAPE, "FP32 positions"),
        ("topk_mx", (), {"axis": 0}, Cause.BAD_SHAPE, "at least one dimension"),
        ("topk_mx", (2, 3), {"axis": -3}, Cause.BAD_REQUEST, "but -3 came"),
        ("topk_mx", (2, 3), {"k": 4}, Cause.BAD_REQUEST, "param k must be at most 3"),
        ("topk_mx", (2, 3), {"k": 7, "axis": 2, "ret_type": 3}, Cause.BAD_REQUEST, "param k must be at most 6"),
        ("topk_mx", (2, 0), {"k": 0}, Cause.BAD_SHAPE, "the axis is empty"),
        ("topk_mx", (0, 2), {"axis": 2}, Cause.BAD_SHAPE, "the axis is empty"),
        ("topk_mx", (2**13, 2**12), {"axis": 2}, Cause.BAD_SHAPE, "FP32 positions"),
        ("topk_mx", (2, 3), {"dtype": 1, "ret_type": 1}, Cause.BAD_REQUEST, "param dtype must be"),
        ("topk_mx", (2, 3), {"ret_type": 4}, Cause.BAD_REQUEST, "param ret_type must be"),
    ],
)
def test_refusals(name, shape, params, cause, text):
    with refused(cause, text):
        reshape(name, [shape], **params)
