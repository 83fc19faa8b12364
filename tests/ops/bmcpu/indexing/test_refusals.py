import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tests.ops.calls import loaded, memory_under, process, refused, reshape, zeros

REQUEST, SHAPE, DTYPE = Cause.BAD_REQUEST, Cause.BAD_SHAPE, Cause.BAD_DTYPE
X, ROW, INTS = zeros(2, 3), zeros(1, 3), np.zeros((2, 3), np.int32)
LONG = np.zeros(2**16, np.int8)
FIRST, SECOND = {"type": 5, "input_index": 1}, {"type": 5, "input_index": 2}
BOTH_AXES = {"count": 2, "info": [FIRST, SECOND]}
LIKE_X = {"dim": 2, "shape": [2, 3]}
TOO_MANY = "the limit is 2147483647 elements"

REFUSALS = {
    "gathernd": [
        ([X, [0]], {}, SHAPE, "indices must have rank 2 or more"),
        ([X, zeros(3, 1)], {}, SHAPE, "from 1 to 2 coordinates"),
        ([X, zeros(0, 1)], {}, SHAPE, "but it holds 0"),
        ([X, [[0], [3]]], {}, REQUEST, "coordinate 1 of input indices must be from -3 to 2, but 3 came"),
        ([X, [[0, np.nan]]], {}, REQUEST, "but nan came"),
        ([X, [[-np.inf]]], {}, REQUEST, "but -inf came"),
        ([X, [[-3.0]]], {}, REQUEST, "but -3.0 came"),
        ([X, [[True]]], {}, DTYPE, "but BOOL came"),
    ],
    "gathernd_tf": [
        ([X, 0], {}, SHAPE, "indices must have rank 1 or more"),
        ([X, [0]], {"batch_dims": -1}, REQUEST, "batch_dims must be an integer from 0"),
        ([X, [0, 0]], {"batch_dims": 1}, REQUEST, "batch_dims must be below 1"),
        ([X, [[0]]], {"batch_dims": 1}, SHAPE, "must agree on their first 1 axes"),
        ([X, [[0, 0]] * 2], {"batch_dims": 1}, SHAPE, "from 1 to 1 coordinates"),
        ([X, INTS[:, :0]], {}, SHAPE, "but it holds 0"),
        ([X, [[2, 0]]], {}, REQUEST, "coordinate 0 of input indices must be from -2 to 1"),
        ([X, [0.0]], {}, DTYPE, "but FP64 came"),
    ],
    "gather_pt": [
        ([X, [0]], {}, SHAPE, "must have the rank of data"),
        ([X, [[0] * 4]], {}, SHAPE, "no larger than it except on axis 0"),
        ([X, INTS], {"axis": 2}, REQUEST, "axis must be from -2 to 1"),
        ([X, INTS + 2], {}, REQUEST, "from -2 to 1, but 2 came"),
        ([X, INTS - 3], {}, REQUEST, "from -2 to 1, but -3 came"),
        ([X, [[2**32]]], {}, REQUEST, "but 4294967296 came"),
        ([X[:0], INTS], {}, REQUEST, "an axis that is empty"),
    ],
    "pytorch_index": [
        ([X, [0]], {}, REQUEST, "missing: end"),
        ([X, [0]], {"start": -1, "end": 1}, REQUEST, "start must be an integer from 0"),
        ([X, [0]], {"start": 1, "end": 1}, REQUEST, "end must be above start"),
        ([X, [0]], {"start": 2, "end": 3}, REQUEST, "end must be at most 2"),
        ([X, [0]], {"end": 2}, REQUEST, "takes 3 inputs"),
        ([X, [[0]]], {"end": 1}, SHAPE, "indices[0] must have shape [D]"),
        ([X, [0, 0], [0]], {"end": 2}, SHAPE, "indices[1] must have shape [2]"),
        ([X, [0], [3]], {"end": 2}, REQUEST, "indices[1] must be from -3 to 2"),
    ],
    "full_index": [
        ([X], {}, REQUEST, "missing: count"),
        ([X], {"count": -1}, REQUEST, "count must be an integer from 0"),
        ([X], {"count": 3}, REQUEST, "count must be at most 2"),
        ([zeros()], {"count": 0}, SHAPE, "data must have rank 1 or more"),
        ([X], {"count": 1, "info.0.type": 4}, REQUEST, "info.0.type must be 0 (none) or 5 (tensor), but 4 came"),
        ([X, 0], {"count": 1, "info.0.type": 5}, REQUEST, "info.0.input_index must name"),
        ([X, 0], BOTH_AXES, REQUEST, "info.1.input_index must name"),
        ([X, 0], {"count": 1, "info": [FIRST | {"input_is_bool": 1}]}, REQUEST, "input_is_bool must be 0"),
        ([X, [True, False], 0], BOTH_AXES, DTYPE, "but BOOL came"),
        ([X, [0, 0], [0, 0, 0]], BOTH_AXES, SHAPE, "must broadcast together, but their shapes are [2] and [3]"),
        ([X, LONG[:0], 3], BOTH_AXES, REQUEST, "from -3 to 2, but 3 came"),
        ([X, LONG[:, None], LONG], BOTH_AXES, SHAPE, TOO_MANY),
        ([X, np.zeros((1,) * 8, int)], {"count": 1, "info": [FIRST]}, SHAPE, "the output has 9 dimensions"),
        ([X], {"count": 0, "dtype": 8}, REQUEST, "param dtype must be 0 (float32) or"),
        ([X], {"count": 0, "dtype": 1}, DTYPE, "as wide as input data, which holds FP32, but float16 came"),
    ],
    "embedding": [
        ([[0], zeros(3)], {}, SHAPE, "weight must have shape [V, D]"),
        ([[-1], X], {}, REQUEST, "from 0 to 1, but -1 came"),
        ([[2], X], {}, REQUEST, "from 0 to 1, but 2 came"),
        ([[0], X], {"padding_idx": 2}, REQUEST, "padding_idx must be from -2 to 1"),
        ([[0], X], {"padding_idx": -3}, REQUEST, "padding_idx must be from -2 to 1"),
    ],
    "embedding_bag": [
        ([X, [0], [0]], {"mode": 3}, REQUEST, "mode must be 0 (sum) or 1 (mean) or 2 (max)"),
        ([zeros(3), [0], [0]], {}, SHAPE, "weight must have shape [V, D]"),
        ([X, [[0]], [0]], {}, SHAPE, "indices must have shape [N]"),
        ([X, [0], 0], {}, SHAPE, "offsets must have shape [B]"),
        ([X, [0], [0]], {"embedding_dim": 2}, REQUEST, "embedding_dim must be 3"),
        ([X, [0], [0]], {"num_embeddings": 3}, REQUEST, "num_embeddings must be at most 2"),
        ([X, [0], [0]], {"num_embeddings": -1}, REQUEST, "num_embeddings must be an integer from 0"),
        ([X, [-1, 0], [1]], {}, REQUEST, "but -1 came"),
        ([X, [0], [2]], {}, REQUEST, "offsets must be from 0 to 1, but 2 came"),
        ([X, [0], [-1]], {}, REQUEST, "offsets must be from 0 to 1, but -1 came"),
        ([X, [0], [0, 1, 0]], {}, REQUEST, "must not decrease, but 0 follows 1"),
    ],
    "where": [
        ([1], {}, SHAPE, "cond must have rank 1 or more"),
        ([zeros(*[1] * 9)], {}, SHAPE, "cond has 9 dimensions"),
    ],
    "where_squeeze_gather": [
        ([[1]], {}, REQUEST, "takes 2 to 9 inputs"),
        ([[1]] * 10, {}, REQUEST, "takes 2 to 9 inputs"),
        ([X, 1], {}, SHAPE, "cond must have shape [N] or [N, 1, ...]"),
        ([X, [[1, 1]]], {}, SHAPE, "cond must have shape [N] or [N, 1, ...]"),
        ([X, X, [1, 0, 0]], {"axes": [1, 0]}, SHAPE, "data[1] must be at least as long as cond"),
        ([X, [1]], {"axes": [2]}, REQUEST, "axes[0] must be from -2 to 1"),
        ([0.0, [1]], {}, SHAPE, "at least one dimension"),
    ],
    "masked_select": [
        ([X, [1, 1]], {}, SHAPE, "must broadcast together"),
        ([X, [1, 1, 1]], {"bcast_from_begin": True}, SHAPE, "must broadcast together"),
        ([LONG[:, None], LONG + 1], {}, SHAPE, TOO_MANY),
    ],
    "index_put": [
        ([X, [0], ROW], {"mode": 0}, REQUEST, "mode must be 1"),
        ([X, 0, ROW], {}, SHAPE, "indices must have shape [K]"),
        ([0.0, [0], 0.0], {}, SHAPE, "data must have rank 1 or more"),
        ([X, [0], X], {}, SHAPE, "values must broadcast to shape [1, 3]"),
        ([X, [0], ROW[None]], {}, SHAPE, "values must broadcast to shape [1, 3]"),
        ([X, [2], ROW], {}, REQUEST, "from -2 to 1, but 2 came"),
        ([X, [True, False], ROW], {}, DTYPE, "but BOOL came"),
        ([X, [0, 1], INTS], {}, DTYPE, "values must hold floats, since the data holds FP32, but INT32 came"),
        ([INTS, [0], 1.0], {}, DTYPE, "values must hold integers"),
        ([INTS, [0], 2**31], {}, REQUEST, "but 2147483648 came"),
        ([X, [0], 1e39], {}, REQUEST, "beyond the range of FP32"),
        ([[True], [0], 1], {}, DTYPE, "values must hold BOOL"),
        ([[True], [0], True], {"accumulate": 1}, DTYPE, "add needs floats or integers"),
        ([LONG[None], LONG, 1], {}, SHAPE, TOO_MANY),
    ],
    "scatter_nd": [
        ([[0], ROW, X], {}, REQUEST, "missing: dim, shape"),
        ([[0], ROW, X], LIKE_X | {"dim": 9}, REQUEST, "dim must be an integer from 1 to 8"),
        ([[0], ROW, X], LIKE_X | {"shape": [2, -3]}, REQUEST, "no negative size"),
        ([0, ROW, X], LIKE_X, SHAPE, "indices must have rank 1 or more"),
        ([[[0, 0, 0]], zeros(1), X], LIKE_X, SHAPE, "from 1 to 2 coordinates"),
        ([[0, 0], zeros(), X], LIKE_X, SHAPE, "updates must have shape [2, 3]"),
        ([[0], ROW, 0], LIKE_X, SHAPE, "target must have rank 1 or more"),
        ([[0], ROW, [2, 3, 1]], LIKE_X, SHAPE, "target must have shape [2]"),
        ([[0], ROW, [2, 4]], LIKE_X, SHAPE, "target must hold [2, 3]"),
        ([[0], ROW, X.T], LIKE_X, SHAPE, "target must have shape [2, 3]"),
        ([[0], ROW, [2.0, 3.0]], LIKE_X, DTYPE, "must hold integer sizes"),
        ([[0], ROW, INTS], LIKE_X, DTYPE, "updates must hold integers"),
        ([[0, 1], INTS, X], LIKE_X, DTYPE, "updates must hold floats"),
        ([[-3], ROW, X], LIKE_X, REQUEST, "from -2 to 1, but -3 came"),
        ([[[0, 0]], zeros(1), [2**16] * 2], {"dim": 2, "shape": [2**16] * 2}, SHAPE, TOO_MANY),
    ],
    "tensor_scatter_op": [
        ([X, [[0]], ROW], {"scatter_op": 6}, REQUEST, "scatter_op must be 0 (assign) or"),
        ([X, [[0]], ROW], {"input_dtype": 1}, REQUEST, "input_dtype must be 0 (float32) or 6 (int32)"),
        ([X, [[0]], ROW], {"input_dtype": 6}, DTYPE, "must agree with input data, which holds FP32"),
        ([INTS, [[0]], ROW], {}, DTYPE, "updates must hold integers"),
        ([X, [0], ROW], {}, SHAPE, "indices must have rank 2 or more"),
        ([X, [[0, 0, 0]], zeros(1)], {}, SHAPE, "from 1 to 2 coordinates"),
        ([X, [[0]], zeros(3)], {}, SHAPE, "updates must have shape [1, 3]"),
        ([X, [[0, 3]], zeros(1)], {}, REQUEST, "coordinate 1 of input indices must be from -3 to 2"),
    ],
    "reverse_sequence": [
        ([X, [0, 0]], {}, REQUEST, "missing: seq_dim"),
        ([zeros(1), [0]], {"seq_dim": 0}, SHAPE, "data must have rank 2 or more"),
        ([X, [0, 0]], {"seq_dim": -2}, REQUEST, "both name axis 0"),
        ([X, [0, 0]], {"seq_dim": 2}, REQUEST, "seq_dim must be from -2 to 1"),
        ([X, [0]], {"seq_dim": 1}, SHAPE, "lengths must have shape [2]"),
        ([X, [0, 4]], {"seq_dim": 1}, REQUEST, "from 0 to 3, but 4 came"),
        ([X, [-1, 0]], {"seq_dim": 1}, REQUEST, "from 0 to 3, but -1 came"),
    ],
    "repeat_interleave": [
        ([X, [1, -1]], {}, REQUEST, "but -1 came"),
        ([X, [2**63 - 1] * 2], {}, REQUEST, "repeats must be from 0 to 2147483647"),
        ([X, [1, 1, 1]], {}, SHAPE, "repeats must have shape [2]"),
        ([X, [[1]]], {}, SHAPE, "repeats must have shape [2]"),
        ([X, 1], {"dim": 2}, REQUEST, "dim must be from -2 to 1"),
        ([X, 1], {"output_size": -1}, REQUEST, "output_size must be an integer from 0"),
        ([X, [1, 2]], {"output_size": 4}, REQUEST, "output_size must be 3"),
        ([zeros(2), np.int32([2**30] * 2)], {}, SHAPE, TOO_MANY),
    ],
}


@pytest.mark.parametrize(
    ("name", "inputs", "params", "cause", "text"), [(name, *row) for name, rows in REFUSALS.items() for row in rows]
)
def test_a_refusal_says_why_and_builds_nothing_large(name, inputs, params, cause, text):
    loaded(name)
    with memory_under(5), refused(cause, text):
        process(name, inputs, **params)


def test_repeat_interleave_cannot_reshape_without_output_size():
    with refused(REQUEST, "reshape needs param output_size"):
        reshape("repeat_interleave", [(2, 3), (2,)])
