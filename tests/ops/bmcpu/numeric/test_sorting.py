import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tests.ops.calls import OPS, check, refused, reshape, run, zeros

FLOAT_TYPES = [ElementType[name].dtype for name in ("FP16", "BF16", "FP32", "FP64")]
TYING = st.sampled_from([0.0, -0.0, 1.0, -1.0, 0.5, np.inf, -np.inf])


@given(
    arrays(np.float32, array_shapes(max_dims=3, min_side=0, max_side=7), elements=TYING, fill=st.nothing()),
    st.sampled_from(FLOAT_TYPES),
    st.booleans(),
    st.data(),
)
def test_topk_agrees_with_a_stable_sort(x, dtype, ranked, data):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    k = data.draw(st.integers(-1, x.shape[axis]))
    due = np.argsort(-x, axis, kind="stable").take(np.arange(x.shape[axis] if k == -1 else k), axis)
    due = due if ranked else np.sort(due, axis)
    x = x.astype(dtype)

    values, indices = run("topk", [x], k=k, axis=axis, sorted=ranked)

    np.testing.assert_array_equal(indices, due.astype(np.int32), strict=True)
    assert (values.dtype, values.tobytes()) == (dtype, np.take_along_axis(x, due, axis).tobytes())
    assert reshape("topk", [x.shape], k=k, axis=axis) == [values.shape, indices.shape]
    assert check("topk", [x], k=k, axis=axis) == values.nbytes + indices.nbytes


def test_ties_at_the_cut_of_a_long_lane_go_to_the_earliest():
    x = np.random.default_rng(0).integers(0, 20, (3, 5000)).astype(np.float32)
    np.testing.assert_array_equal(run("topk", [x], k=600)[1], np.argsort(-x, kind="stable")[:, :600])


def test_float64_is_ranked_at_its_own_precision():
    assert run("topk", [[1.0, 1 + 1e-12, 1e300, 1e301]])[1].tolist() == [3, 2, 1, 0]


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
    assert op.output_names(op.parse_params({"num_outputs": count, "values_used_only": values_only})) == names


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
        ([zeros(2, 6), 2.0], {}, Cause.BAD_DTYPE, "input k must be one of INT8"),
        ([zeros(2, 6)], {"axis": 2}, Cause.BAD_REQUEST, "axis must be from -2 to 1"),
        ([zeros(2, 6)], {"axis": -3}, Cause.BAD_REQUEST, "axis must be from -2 to 1"),
        ([zeros()], {}, Cause.BAD_SHAPE, "at least one dimension"),
        ([zeros(0, 2**31)], {}, Cause.BAD_SHAPE, "INT32 positions"),
        ([np.zeros(3, np.int32)], {}, Cause.BAD_DTYPE, "but INT32 came"),
    ],
)
def test_topk_refusals(inputs, params, cause, text):
    with refused(cause, text):
        check("topk", inputs, **params)
