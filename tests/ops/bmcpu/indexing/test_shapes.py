"""What `reshape` says of each indexing op, and calls whose tensors are empty."""

import numpy as np
import pytest

from tests.ops.calls import reshape, run, zeros

HUGE = 2**40
FIRST, SECOND = {"type": 5, "input_index": 1}, {"type": 5, "input_index": 2}


def indices(*shape):
    return np.zeros(shape, np.int32)


@pytest.mark.parametrize(
    ("name", "shapes", "params", "due"),
    [
        ("gathernd", [(2, 3, 4), (2, 5, 6)], {}, [(5, 6, 4)]),
        ("gathernd_tf", [(2, 3, 4, 5), (2, 7, 2)], {"batch_dims": 1}, [(2, 7, 5)]),
        ("gathernd_tf", [(2, 3), (2,)], {}, [()]),
        ("gather_pt", [(2, 3), (1, 9)], {"axis": -1}, [(1, 9)]),
        ("pytorch_index", [(2, 3, 4, 5), (7,), (7,)], {"start": 1, "end": 3}, [(2, 7, 5)]),
        ("full_index", [(2, 3, 4, 5), (7,), (1,)], {"count": 3, "info": [{}, FIRST, SECOND]}, [(2, 7, 5)]),
        ("full_index", [(2, 3, 4, 5), (7,), ()], {"count": 4, "info": [{}, FIRST, {}, SECOND]}, [(7, 2, 4)]),
        ("full_index", [(2, 3)], {"count": 0}, [(2, 3)]),
        ("embedding", [(2, 3), (9, 4)], {}, [(2, 3, 4)]),
        ("embedding_bag", [(9, 4), (20,), (3,)], {}, [(3, 4)]),
        ("where", [(2, 3, 4)], {}, [(24, 3)]),
        ("where_squeeze_gather", [(5, 2), (2, 7), (5, 1)], {"axes": [0, 1]}, [(5, 2), (2, 7)]),
        ("masked_select", [(2, 1, 3), (2, 3)], {}, [(12,)]),
        ("masked_select", [(2, 1, 3), (2, 3)], {"bcast_from_begin": True}, [(18,)]),
        ("masked_select", [(), ()], {}, [(1,)]),
        ("index_put", [(4, 3), (9,), (3,)], {}, [(4, 3)]),
        ("scatter_nd", [(5,), (5, 3), (2,)], {"dim": 2, "shape": [4, 3, 9]}, [(4, 3)]),
        ("scatter_nd", [(5, 8), (5,), (8,)], {"dim": 8, "shape": [2] * 8}, [(2,) * 8]),
        ("tensor_scatter_op", [(4, 3, 1), (5, 6, 7, 2), (5, 6, 7, 1)], {}, [(4, 3, 1)]),
        ("reverse_sequence", [(4, 3), (4,)], {"seq_dim": -1}, [(4, 3)]),
        ("repeat_interleave", [(4, 3), (3,)], {"dim": 1, "output_size": 11}, [(4, 11)]),
    ],
)
def test_reshape(name, shapes, params, due):
    assert reshape(name, shapes, **params) == due


@pytest.mark.parametrize(
    ("name", "inputs", "params", "due"),
    [
        ("gathernd", [zeros(HUGE, 0), [[HUGE - 1]]], {}, (1, 0)),
        ("gathernd_tf", [zeros(HUGE, 0), indices(HUGE, 0, 1)], {"batch_dims": 1}, (HUGE, 0)),
        ("gather_pt", [zeros(HUGE, 0), indices(HUGE, 0)], {}, (HUGE, 0)),
        ("pytorch_index", [zeros(HUGE, 2, 0), [1]], {"start": 1, "end": 2}, (HUGE, 1, 0)),
        ("full_index", [zeros(2, HUGE, 0), 1, indices(0)], {"count": 3, "info": [FIRST, {}, SECOND]}, (0, HUGE)),
        ("embedding", [indices(0, HUGE), zeros(0, 3)], {}, (0, HUGE, 3)),
        ("embedding_bag", [zeros(0, HUGE), [5], indices(0)], {}, (0, HUGE)),
        ("where", [zeros(HUGE, 0)], {}, (0, 2)),
        ("where_squeeze_gather", [zeros(HUGE, 0), [1, 1]], {}, (2, 0)),
        ("masked_select", [zeros(HUGE, 0, 1), [1, 1]], {}, (0,)),
        ("index_put", [zeros(0, HUGE), indices(0), 1.0], {}, (0, HUGE)),
        ("scatter_nd", [[7], zeros(1, 0), [2**31 - 1, 0]], {"dim": 2, "shape": [2**31 - 1, 0]}, (2**31 - 1, 0)),
        ("tensor_scatter_op", [zeros(2, 0), indices(0, HUGE, 1), zeros(0, HUGE, 0)], {}, (2, 0)),
        ("reverse_sequence", [zeros(1, HUGE, 0), [HUGE]], {"seq_dim": 1}, (1, HUGE, 0)),
        ("repeat_interleave", [zeros(HUGE, 0), 3], {}, (3 * HUGE, 0)),
    ],
)
def test_an_empty_tensor_may_have_huge_axes(name, inputs, params, due):
    assert run(name, inputs, **params)[0].shape == due
