import numpy as np
import pytest
import torch

from tensorpier.protocol.errors import Cause
from tests.ops.bmcpu.numeric.rankings import assert_picked, drawn, drawn_k, ranking
from tests.ops.calls import OPS, check, memory_under, process, refused, reshape, run, zeros


@pytest.mark.parametrize(("name", "largest"), [("topk", True), ("topk_ascending", False)])
def test_topk_agrees_with_a_stable_sort(name, largest):
    for seed in range(600):
        rng = np.random.default_rng(seed)
        x, axis = drawn(rng)
        length, ranked = x.shape[axis], rng.random() < 0.7
        k = drawn_k(rng, length) if length and rng.random() < 0.9 else int(rng.integers(-1, 1))
        due = ranking(x, axis, largest).take(np.arange(length if k == -1 else k), axis)
        due = due if ranked else np.sort(due, axis)

        values, indices = run(name, [x], k=k, axis=axis, sorted=ranked, descending=seed % 2)

        np.testing.assert_array_equal(indices, due.astype(np.int32), f"seed {seed}", strict=True)
        assert_picked(values, x, due, axis)
        assert reshape(name, [x.shape], k=k, axis=axis) == [values.shape, indices.shape]


def test_sort_per_dim_agrees_with_a_stable_sort():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        x, dim = drawn(rng)
        descending, is_argsort, stable = rng.integers(2, size=3).tolist()
        due = ranking(x, dim, descending)

        indices, *rest = run("sort_per_dim", [x], dim=dim, descending=descending, is_argsort=is_argsort, stable=stable)

        np.testing.assert_array_equal(indices, due.astype(np.int32), f"seed {seed}", strict=True)
        assert len(rest) == 1 - is_argsort
        for values in rest:
            assert_picked(values, x, due, dim)


@pytest.mark.parametrize(("shape", "axis", "k"), [((300, 4000), 1, 300), ((30, 50, 400), 1, 3), ((50000, 4), 1, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_lanes_agree_with_torch(shape, axis, k, dtype):
    x = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(dtype)
    for got, due in zip(run("topk", [x], k=k, axis=axis), torch.topk(torch.from_numpy(x), k, axis), strict=True):
        np.testing.assert_array_equal(got, due)


def test_the_best_may_recur_at_any_period():
    for period in range(2, 200):
        x = np.random.default_rng(period).random((2, 3000), np.float32)
        x[0, ::period] += 1
        np.testing.assert_array_equal(run("topk", [x], k=4)[1], ranking(x, 1, descending=True)[:, :4])


def test_a_few_of_a_huge_lane_take_little_memory():
    x = np.arange(4_000_000, dtype=np.float32)
    process("topk", [x[:1]])
    with memory_under(1):
        assert process("topk", [x], k=2)[1].tolist() == [3_999_999, 3_999_998]


@pytest.mark.parametrize(
    "x", [[1.0, 1 + 1e-12, 1e300, 1e301], [-(2**63), 2**60, 2**60 + 1, 2**63 - 1], np.arange(4, dtype="i4") + 2**30]
)
def test_wide_types_are_ranked_at_their_own_precision(x):
    assert run("topk", [x])[1].tolist() == [3, 2, 1, 0]
    assert run("topk", [x], k=1)[1].tolist() == [3]


@pytest.mark.parametrize("k", range(1, 6))
def test_nan_leaves_positions_distinct(k):
    x = np.array([0x7FC00000, 0x3F800000, 0x7F800001, 0xFFC00000, 0], np.uint32).view(np.float32)
    assert run("topk", [x], k=k)[1].tolist() == [1, 4, 0, 2, 3][:k]


@pytest.mark.parametrize("k", [np.int64(3), np.array([3], np.uint8)])
@pytest.mark.parametrize("param", [1, 100])
def test_a_k_input_overrides_the_param(k, param):
    assert run("topk", [zeros(2, 6), k], k=param)[0].shape == (2, 3)
    assert check("topk", [zeros(2, 6), k], k=param) == 2 * 3 * 8


def test_reshape_answers_from_the_param_even_with_a_k_input():
    assert reshape("topk", [(2, 6), (1,)], k=4) == [(2, 4), (2, 4)]
    assert reshape("topk", [(2, 6), ()], num_outputs=1) == [(2, 6)]


@pytest.mark.parametrize(
    ("count", "values_only", "names"),
    [(2, True, ["values", "indices"]), (1, True, ["values"]), (1, False, ["indices"])],
)
def test_the_params_choose_the_outputs(count, values_only, names):
    op = OPS.find("topk")
    params = {"k": 1, "num_outputs": count, "values_used_only": values_only}
    assert op.output_names(1, op.parse_params(params)) == names
    due = [{"values": [7], "indices": [1]}[name] for name in names]
    assert [output.tolist() for output in run("topk", [[3, 7]], **params)] == due


def test_an_empty_tensor_may_have_huge_axes():
    assert run("topk", [zeros(2**40, 0, 6)], k=2)[0].shape == (2**40, 0, 2)


@pytest.mark.parametrize(
    ("inputs", "params", "cause", "text"),
    [
        ([zeros(2, 6)], {"k": 7}, Cause.BAD_REQUEST, "param k must be from -1 to 6"),
        ([zeros(2, 6), -2], {}, Cause.BAD_REQUEST, "input k must be from -1 to 6"),
        ([zeros(2, 6), 2**32 + 1], {}, Cause.BAD_REQUEST, "but 4294967297 came"),
        ([zeros(2, 6), np.uint64(2**64 - 1)], {}, Cause.BAD_REQUEST, "but 18446744073709551615 came"),
        ([zeros(2, 6), [1, 2]], {}, Cause.BAD_SHAPE, "input k must hold one element"),
        ([zeros(2, 6), 2.0], {}, Cause.BAD_DTYPE, "input k must hold integers"),
        ([zeros(2, 6)], {"axis": 2}, Cause.BAD_REQUEST, "axis must be from -2 to 1"),
        ([zeros(2, 6)], {"axis": -3}, Cause.BAD_REQUEST, "axis must be from -2 to 1"),
        ([zeros()], {}, Cause.BAD_SHAPE, "at least one dimension"),
        ([zeros(0, 2**31)], {}, Cause.BAD_SHAPE, "INT32 positions"),
        ([np.zeros(3, bool)], {}, Cause.BAD_DTYPE, "but BOOL came"),
    ],
)
@pytest.mark.parametrize("name", ["topk", "topk_ascending"])
def test_topk_refusals(name, inputs, params, cause, text):
    with refused(cause, text):
        check(name, inputs, **params)


@pytest.mark.parametrize(
    ("shape", "dim", "cause", "text"),
    [((2, 3), 2, Cause.BAD_REQUEST, "param dim must be from -2 to 1"), ((), 0, Cause.BAD_SHAPE, "one dimension")],
)
def test_sort_per_dim_refusals(shape, dim, cause, text):
    with refused(cause, text):
        reshape("sort_per_dim", [shape], dim=dim)
